"""The one reader of calibration and validation data."""

import json
import random
import tracemalloc
from pathlib import Path

import pyarrow.parquet
import pytest
import vocabularies

from shardwright import ShardwrightError
from shardwright.tokenization import datasets
from shardwright.tokenization.datasets import Dataset
from shardwright.tokenization.spec import TokenizerSpec
from shardwright.tokenization.tokenizer import Tokenizer
from shardwright.validation.samples import DEFAULT_TEXT

TEXT = DEFAULT_TEXT.read_text().strip()
PARAGRAPHS = TEXT.split("\n\n")


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(vocabularies.byte_level()._tokenizer, TokenizerSpec())


def locate(path):
    return Dataset.locate(str(path), "validate.text")


def turns(paragraph, speaker, key):
    return [{speaker: "user", key: line} for line in paragraph.split("\n")]


def write(path, records):
    if path.suffix.lower() == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    else:
        lines = "\n\n".join(map(json.dumps, records))
        path.write_text(lines, encoding="utf-8-sig", newline="\r\n")


RECORDS = {
    "text": lambda p: {"id": 1, "text": p},
    "openai": lambda p: {"messages": turns(p, "role", "content")},
    "parts": lambda p: {"messages": [{"role": "user", "content": [{"type": "text", "text": p}]}]},
    "sharegpt": lambda p: {"conversations": turns(p, "from", "value")},
}


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSONL", "a.ndjson", "a.json", "a.Parquet"])
@pytest.mark.parametrize("form", RECORDS)
def test_records_give_the_tokens_of_their_text(tmp_path, tokenizer, name, form):
    write(tmp_path / name, list(map(RECORDS[form], PARAGRAPHS)))
    data, shape = locate(tmp_path / name), {"vocab": 400, "count": 5, "length": 32}
    expected = tokenizer.backend.encode(TEXT).ids
    assert data.first_tokens(tokenizer, vocab=400, count=9999) == expected
    plain = locate(DEFAULT_TEXT).spread_windows(tokenizer, **shape)
    assert data.spread_windows(tokenizer, **shape) == plain


def test_windows_begin_at_equal_steps_however_the_file_is_read(tmp_path, tokenizer, monkeypatch):
    draw = random.Random(0)
    for _ in range(20):
        monkeypatch.setattr(datasets, "CHUNK_CHARACTERS", draw.randint(1, 300))
        count, step = draw.randint(1, 6), draw.randint(200, 400)
        text = f"A{TEXT[: count * step - 2]}Z"
        (tmp_path / "a.txt").write_text(
            " \n" * draw.randint(0, 9) + text + "\n" * draw.randint(0, 9)
        )
        windows = locate(tmp_path / "a.txt").spread_windows(
            tokenizer, vocab=400, count=count, length=16
        )
        parts = [text[n * step :][:step] for n in range(count)]
        assert windows == [tokenizer.backend.encode(part).ids[:16] for part in parts]

        ids = list(range(count * step))
        cuts = [0, *sorted(draw.choices(ids, k=5)), len(ids)]
        write(tmp_path / "a.jsonl", [{"input_ids": ids[cuts[n] : cuts[n + 1]]} for n in range(6)])
        windows = locate(tmp_path / "a.jsonl").spread_windows(
            None, vocab=len(ids), count=count, length=16
        )
        assert windows == [ids[n * step :][:16] for n in range(count)]


@pytest.mark.parametrize("name", ["large.txt", "large.jsonl"])
def test_memory_does_not_follow_the_files_size(tmp_path, tokenizer, name):
    line = json.dumps({"text": TEXT + "🙂"}, ensure_ascii=False) + "\n"
    (tmp_path / name).write_text(line * (20_000_000 // len(line)))
    tracemalloc.start()
    try:
        data = locate(tmp_path / name)
        assert len(data.first_tokens(tokenizer, vocab=400, count=512)) == 512
        assert len(data.spread_windows(tokenizer, vocab=400, count=4, length=64)) == 4
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"body": "a"}', "Set validate.column"),
        ("a.jsonl", b'{"messages": [{"role": "user", "contents": "a"}]}', "neither text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": [1]}', "mixes text and token ids"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "is UTF-16"),
        ("a.jsonl", '{"text": "é"}'.encode("latin-1"), "not UTF-8"),
        ("a.txt", "café au lait".encode("latin-1"), "not UTF-8"),
        ("A.CSV", b"text\nwords", "Convert it"),
    ],
)
def test_bad_data_is_named(tmp_path, tokenizer, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ShardwrightError, match=cause):
        locate(tmp_path / name).first_tokens(tokenizer, vocab=400, count=9)


def test_validate_reads_chats(shop, llama):
    write(Path("CHATS.JSONL"), list(map(RECORDS["sharegpt"], PARAGRAPHS)))

    def perplexity(text):
        record = shop.build("until=validate", f"validate.text={text}", "validate.window=32")
        return record.stages["validate"].metrics["perplexity"]

    assert perplexity("CHATS.JSONL") == pytest.approx(perplexity(DEFAULT_TEXT))
