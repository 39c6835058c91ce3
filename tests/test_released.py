"""What each release wrote still opens. `released/VERSION` is that release's own output."""

import csv
import json
from pathlib import Path

import pytest

from shardwright import Engine
from shardwright.cli import report

pytestmark = pytest.mark.parametrize(
    "release", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda path: path.name
)


def test_its_engine_gives_the_same_answer(release):
    then = json.loads((release / "answer.json").read_text())
    with Engine.load(release / "engine", device="cpu") as engine:
        (now,) = engine.generate([[1, 2, 3]], temperature=0, max_tokens=8)
    assert now.token_ids == then["token_ids"]
    assert now.logprobs == pytest.approx(then["logprobs"], abs=1e-5)


def test_its_record_is_reported(release, capsys):
    assert report.main([str(release / "run"), "--csv", "-"]) == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    stages = json.loads((release / "run/result.json").read_text())["stages"]
    assert float(row["perplexity"]) == stages["validate"]["metrics"]["perplexity"]
