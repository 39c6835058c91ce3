"""What each release wrote still opens. `released/VERSION` is that release's own output."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from shardwright import Engine, ShardwrightError
from shardwright.cli import report
from shardwright.engines.folder import read_manifest
from shardwright.system import files

RELEASED = Path(__file__).with_name("released")


def released(pattern):
    folders = sorted(path.parent for path in RELEASED.glob(pattern))
    assert folders
    return pytest.mark.parametrize(
        "folder", folders, ids=lambda one: str(one.relative_to(RELEASED))
    )


@released("*/*/answer.json")
def test_an_engine_gives_the_same_answer(shop, folder):
    then = json.loads((folder / "answer.json").read_text())
    with Engine.load(folder / "engine", device="cpu") as engine:
        (now,) = engine.generate([[1, 2, 3]], temperature=0, max_tokens=8, ignore_eos=True)
    assert now.token_ids == then["token_ids"]
    assert now.logprobs == pytest.approx(then["logprobs"], abs=1e-5)


@released("*/*/result.json")
def test_a_record_is_reported(folder, capsys):
    assert report.main([str(folder), "--csv", "-"]) == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    stages = json.loads((folder / "result.json").read_text())["stages"]
    assert float(row["perplexity"]) == stages["validate"]["metrics"]["perplexity"]


def test_format_1_gets_a_format_for_each_matrix():
    manifest = read_manifest(RELEASED / "0.2.0/llama-int4-tp2/engine")
    (format,) = manifest.scheme.distinct_formats
    assert (manifest.format, format.element, format.group_size) == (2, "int4", 16)
    assert {"layer-000.down.weight", "head.logits.weight"} <= manifest.scheme.formats.keys()
    assert "layer-001.down.weight" not in manifest.scheme.formats


def test_a_later_format_asks_for_a_later_release(tmp_path):
    engine = shutil.copytree(RELEASED / "0.2.0/llama-int4-tp2/engine", tmp_path / "engine")
    values = files.read_manifest(engine / "engine.json", dict)
    values.pop("checksum", None)
    files.write_manifest(engine / "engine.json", values | {"format": 3})
    with pytest.raises(ShardwrightError, match=r"format 3\. Upgrade Shardwright"):
        Engine.load(engine)
