"""Engines and exports against transformers, for each way in which a tokenizer can be saved."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import tokenizers
import transformers
import vocabularies
from vocabularies import READ_BY_TRANSFORMERS, TEMPLATE, VOCAB

from shardwright import Engine, ShardwrightError
from shardwright.engines.folder import read_manifest
from shardwright.runtime.prompts import Prompts
from shardwright.tokenization import tokenizer as tokenizer_module
from shardwright.tokenization.detokenizer import Detokenizer
from shardwright.validation.samples import DEFAULT_TEXT

FRAGMENTS = [
    *("The", " ferry", " the", "ferry", "'S", "'ll", "1234", "12", ".", " ,", "{{ x }}", "a"),
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u200d", "\x00", "\ufffd", "\ufeff"),
    *("é", "e\u0301", "水山", "猫", "🙂", "👩‍👩‍👧", "ﬁ", "שלום", "<0x41>x", "<", "|>"),
    *("<s>", "</s>", "<unk>", "<|open|>", "<|close|>", "<|endoftext|>", "<|eot_id|>"),
    *("<|im_end|>", "<|extra_1|>"),
]
CALL = {"type": "function", "function": {"name": "tides", "arguments": {"port": "Ål"}}}


def awkward_texts(count):
    draw = random.Random(0)
    return ["".join(draw.choices(FRAGMENTS, k=draw.randint(1, 8))) for _ in range(count)]


def built(shop, *words):
    folder = Path(shop.build(*words).engine)
    return Prompts.of(folder, read_manifest(folder))


def exported(shop):
    """The export as transformers loads it, and as an engine that is built from it does."""
    shop.build("pipeline=export", "until=export", "output=exported")
    assert not any("auto_map" in path.read_text() for path in Path("exported").glob("*config.json"))
    rebuilt = built(shop, "model.source=exported", "output=again")
    return transformers.AutoTokenizer.from_pretrained("exported"), rebuilt


def exported_end_ids():
    """Where transformers' `generate` stops."""
    name = "generation_config.json"
    config = Path("exported", name if Path("exported", name).exists() else "config.json")
    ids = json.loads(config.read_text())["eos_token_id"]
    return ids if isinstance(ids, list) else [ids]


def assert_streams_as_a_whole(ours, theirs, tokens):
    """With the prompt cut at each token, and the answer ended at each later one."""
    texts = [theirs.decode(tokens[:n], skip_special_tokens=True) for n in range(len(tokens) + 1)]
    for cut in range(len(tokens)):
        detokenizer, streamed, prompt = Detokenizer(ours, tokens[:cut]), "", texts[cut]
        for end in range(cut + 1, len(tokens) + 1):
            streamed += detokenizer.add([tokens[end - 1]])
            answer = streamed + detokenizer.pending()
            assert texts[end].endswith(answer)
            if texts[end].startswith(prompt):
                assert prompt + answer == texts[end]
            elif prompt.endswith("\ufffd") and not texts[end].endswith("\ufffd"):
                # The answer has completed a character. It holds that one, and repeats no other.
                before = texts[end].removesuffix(answer)
                assert before in texts[: cut + 1] or before == prompt[:-1]
                assert len(before) >= max(len(t) for t in texts[:cut] if texts[end].startswith(t))
        at_once = Detokenizer(ours, tokens[:cut])
        assert at_once.add(tokens[cut:]) + at_once.pending() == answer


def assert_same_text(prompts, theirs):
    ours, draw = prompts.tokenizer, random.Random(1)
    for number, text in enumerate(awkward_texts(150)):
        tokens = theirs.encode(text)
        assert ours.encode(text) == tokens, text
        if number % 5 == 0:
            assert_streams_as_a_whole(ours, theirs, tokens[:20])
            assert_streams_as_a_whole(ours, theirs, draw.choices(range(VOCAB - 250), k=12))
        if number % 5 == 0 and theirs.chat_template:
            chat = [
                {"role": "user", "name": "pilot", "content": text},
                {"role": "assistant", "content": "", "tool_calls": [CALL]},
            ]
            switch = {"enable_thinking": bool(number % 2)}
            expected = theirs.apply_chat_template(chat, add_generation_prompt=True, **switch)
            assert prompts.chat(chat, switch) == expected["input_ids"]


@pytest.mark.parametrize("form", READ_BY_TRANSFORMERS)
def test_ids_chats_and_streams_are_those_of_transformers(shop, monkeypatch, form):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    family, write = READ_BY_TRANSFORMERS[form]
    tiny.make(family, vocab_size=VOCAB, num_hidden_layers=1).save_pretrained("model")
    write(Path("model"))
    theirs, ours = transformers.AutoTokenizer.from_pretrained("model"), built(shop)
    assert theirs.chat_template
    assert_same_text(ours, theirs)
    assert set(ours.spec.end_ids) == {0, theirs.eos_token_id}
    export, rebuilt = exported(shop)
    assert_same_text(ours, export)
    assert (rebuilt.spec, exported_end_ids()) == (ours.spec, list(ours.spec.end_ids))


def save_as_meta(folder):
    tiny.save_as_meta(tiny.make("llama", vocab_size=VOCAB), folder, files=1)


def save_as_qwen1(folder):
    model = tiny.make("qwen2", vocab_size=VOCAB, num_key_value_heads=6)
    tiny.save_as_qwen1(model, folder, auto_map={"AutoConfig": "configuration_qwen.QWenConfig"})


def save_as_kimi(folder):
    tiny.make("deepseek-v3", vocab_size=VOCAB, eos_token_id=None).save_pretrained(folder)
    tiny.edit_json(folder / "config.json", drop=["bos_token_id"], model_type="kimi_k2")


def save_as_baichuan(folder):
    model = tiny.make("llama", vocab_size=VOCAB, num_key_value_heads=6)
    tiny.save_as_baichuan(model, folder, "BaiChuanForCausalLM")


@pytest.mark.parametrize(
    ("save", "write"),
    [
        (save_as_meta, vocabularies.llama2),
        (save_as_meta, vocabularies.llama3),
        (save_as_qwen1, vocabularies.qwen1),
        (save_as_baichuan, vocabularies.baichuan),
        (save_as_kimi, vocabularies.kimi),
    ],
)
def test_files_that_transformers_cannot_read_encode_as_their_own_library_does(shop, save, write):
    save(Path("model"))
    encode, end_ids = write(Path("model"))
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    ours = built(shop)
    export, rebuilt = exported(shop)
    for text in awkward_texts(300):
        assert ours.tokenizer.encode(text) == export.encode(text) == encode(text), text
    assert_same_text(ours, export)
    assert_same_text(rebuilt, export)
    assert list(ours.spec.end_ids) == list(rebuilt.spec.end_ids) == exported_end_ids() == end_ids
    config = json.loads(Path("exported/config.json").read_text())
    assert config.get("bos_token_id") == export.bos_token_id


def test_a_unigram_file_with_sentencepieces_own_normalization(shop):
    save_as_meta(Path("model"))
    usual = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}
    theirs = vocabularies.sentencepiece_file(
        Path("model"), model_type="unigram", vocab_size=200, byte_fallback=False, **usual
    )
    ours = built(shop).tokenizer
    for text in (
        "The ferry left at 1234, é",
        "  the ﬁrst\n\nferry 猫猫 ",
        DEFAULT_TEXT.read_text(),
    ):
        assert ours.encode(text) == theirs.encode(text, add_bos=True)


def test_a_bare_file_that_the_familys_class_would_misread_is_used_as_it_is(shop):
    """transformers would put Qwen's byte-level rules on this SentencePiece vocabulary."""
    tiny.make("qwen3", vocab_size=VOCAB, num_hidden_layers=1).save_pretrained("model")
    trained, text = tokenizers.SentencePieceBPETokenizer(), "The ferry left"
    trained.train([str(DEFAULT_TEXT)], 300, show_progress=False)
    trained.save("model/tokenizer.json")
    assert "used as it is" in shop.build().stages["convert"].metrics["notes"][0]
    expected = trained.encode(text).ids
    assert built(shop).tokenizer.encode(text) == exported(shop)[0].encode(text) == expected


def test_metas_weights_with_a_tokenizer_json(shop):
    save_as_meta(Path("model"))
    (trained := vocabularies.byte_level()).save("model/tokenizer.json")
    expected = trained.encode("The ferry").ids
    assert built(shop).tokenizer.encode("The ferry") == expected
    assert exported(shop)[0].encode("The ferry") == expected


def test_files_as_windows_saves_them(shop):
    tiny.make("gpt2", vocab_size=VOCAB).save_pretrained("model")
    READ_BY_TRANSFORMERS["vocab.json and merges.txt"][1](Path("model"))
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    for path in Path("model").iterdir():
        if path.suffix != ".safetensors":
            path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_text(built(shop), theirs)


@pytest.mark.parametrize("form", ["saved by transformers", "sentencepiece with markers"])
def test_text_in_chunks_has_the_tokens_of_the_whole(shop, monkeypatch, form):
    tiny.make("llama", vocab_size=VOCAB, num_hidden_layers=1).save_pretrained("model")
    READ_BY_TRANSFORMERS[form][1](Path("model"))
    text = DEFAULT_TEXT.read_text() + " a b ".join(awkward_texts(200))
    monkeypatch.setattr(tokenizer_module, "CHUNK_CHARACTERS", 150)
    chunks = list(built(shop).tokenizer.encode_chunks([text[:999], text[999:]]))
    assert len(chunks) > 30
    expected = transformers.AutoTokenizer.from_pretrained("model").encode(text)
    assert [token for chunk in chunks for token in chunk] == expected


def open_format_1(name):
    """An engine that 0.2.0 wrote. Nothing may be written to it, as it can be read-only."""
    folder = Path(__file__).with_name("released_tokenizers") / name
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    engine = Engine.load(folder, device="cpu")
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before
    return engine, folder / "tokenizer"


def test_an_engine_of_format_1_gets_its_added_tokens_template_and_defaults():
    engine, files = open_format_1("sentencepiece")
    with engine:
        assert_same_text(engine.prompts, transformers.AutoTokenizer.from_pretrained(files))
        assert engine.prompts.spec.end_ids == (0, 2, 401)
        assert engine.generate("The ferry left at 1234, é").text == "!!!Mer"  # as in 0.2.0


def test_an_engine_of_format_1_with_metas_tiktoken_file():
    engine, _ = open_format_1("tiktoken")
    with engine:
        assert engine.tokenizer.encode("<|eot_id|>") == [399, 408]
        assert engine.prompts.spec.end_ids == (400, 407, 408)
        answer = engine.generate("The ferry left at 1234, é", temperature=0, max_tokens=5)
    assert (answer.token_ids, answer.text) == ([99, 326, 99, 42, 119], "\ufffdur\ufffdK\ufffd")


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4321\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.model", POINTER, "tokenizer.model is a Git LFS pointer"),
        ("tokenizer.json", POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.json", "<!DOCTYPE html>", "it is a web page"),
        ("tokenizer.json", '{"model": ', "(tokenizer.json) cannot be read"),
        ("tokenizer.model", "neither kind of file", "(tokenizer.model) cannot be read"),
        ("tokenizer.model", "", "tokenizer.model"),
        ("tokenizer_config.json", "[]", "model/tokenizer_config.json cannot be read"),
        ("generation_config.json", '{"top_p": 2}', "generation_config.json is not valid"),
    ],
)
def test_a_damaged_file_is_named(shop, name, content, cause):
    tiny.make("llama", num_hidden_layers=1).save_pretrained("model")
    Path("model", name).write_text(content)
    assert cause in shop.refusal()


def test_a_checkpoint_with_no_tokenizer_says_so(shop):
    tiny.make("llama", num_hidden_layers=1).save_pretrained("model")
    (note,) = shop.build().stages["convert"].metrics["notes"]
    assert note.startswith("No tokenizer was found")
    with pytest.raises(ShardwrightError, match=r"put tokenizer\.json or tokenizer\.model"):
        built(shop).tokens("text", room=1)
    vocabularies.byte_level().save_model("model")
    assert "vocab.json is not used" in shop.build().stages["convert"].metrics["notes"][0]


def test_converting_imports_no_torch_and_runs_none_of_the_checkpoints_code(tmp_path):
    vocabularies.sentencepiece_file(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    code = {"AutoTokenizer": ["own.OwnTokenizer", None]}
    vocabularies.write_json(
        tmp_path / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=code
    )
    script = """if True:
        import pathlib, sys
        from shardwright.tokenization import conversion
        here, config = pathlib.Path(), {"model_type": "llama"}
        names = ["tokenizer.model", "tokenizer_config.json", "own.py"]
        assert "transformers" not in sys.modules
        with conversion.torch_hidden():
            converted = conversion.convert(here, names, config, "", here / "copies")
        print("torch" in sys.modules, converted.notes)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.startswith("False"), done.stderr
    assert "OwnTokenizer, whose code is never run" in done.stdout
    assert "no BOS token" in done.stdout
