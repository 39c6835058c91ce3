"""`shardwright report`, on records written for the purpose."""

import csv
import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from shardwright import ShardwrightError
from shardwright.cli import report
from shardwright.pipelines.records import Origin, StageRecord
from shardwright.reporting import charts
from shardwright.reporting.record import BuildRecord, ModelRevision
from shardwright.system.redaction import Secrets

NASTY = '=1+1;@SUM(A1)</pre></title><script>alert("x")</script>\x1b[2J{{ 7 * 7 }}'
# All that the first release wrote.
FIRST_FORMAT = {
    "format": 1,
    "status": "ok",
    "error": None,
    "engine": "/somewhere/engine",
    "stages": {
        "shard": {
            "status": "ran",
            "seconds": 1.2,
            "peak_rss_bytes": 118_000_000,
            "peak_process_rss_bytes": 58_000_000,
            "metrics": {"ranks": [{"bytes": 20_000_000}, {"bytes": 22_000_000}]},
            "reason": None,
            "artifact": "/somewhere/shard/5e0c",
            "digest": "91b7",
        }
    },
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, classes):
        return sum(attributes.get("class") == classes for _, attributes in self.tags)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, method, kl, speed, size, device="cpu", **changes):
    timeline = [(0.1, 50_000_000), (0.2, 300_000_000)]
    stages = {
        "shard": StageRecord("cached", metrics={"ranks": [{"bytes": size}]}),
        "validate": StageRecord(
            "ran", 2, 300_000_000, metrics={"kl": kl}, needs=("shard",), memory_timeline=timeline
        ),
        "benchmark": StageRecord(
            "cached",
            metrics={"tokens_per_second": speed, "device": device},
            needs=("shard", "validate"),
        ),
    }
    fields = {
        "status": "ok",
        "stages": stages,
        "started": "2025-01-01T00:00:00+00:00",
        "origin": Origin(choices={"quantize": method}),
        "config": {"quantize": {"method": method}, "output": name},
        "source": ModelRevision("owner/name", "abc"),
        "memory_budget_bytes": 500_000_000,
    }
    Path(name).mkdir(parents=True)
    BuildRecord(**fields | changes).save(Path(name), Secrets({}))


def lines_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_best_trade_offs(capsys):
    save("runs/0", "none", 0.00001, 10, 400_000_000)
    save("runs/1", "int8", 0.01, 30, 200_000_000)
    save("runs/2", "fp8", 0.02, 20, 200_000_000, memory_budget_bytes=200_000_000)
    save("runs/10", "int4", 0.3, 25, 100_000_000)
    save("runs/11", "gptq", 0.0, 99, 1, status="failed", error="It broke.")
    assert report.main(["runs", "runs/1"]) == 0
    assert [(line["settings"], line["best_trade_off"]) for line in lines_of("runs/report.csv")] == [
        ("quantize=none", "speed size"),
        ("quantize=int8", "speed size"),
        ("quantize=fp8", ""),
        ("quantize=int4", "size"),
        ("quantize=gptq", ""),
    ]
    said = capsys.readouterr().out
    assert (
        " ".join(said.splitlines()[4].split())
        == "3 quantize=int4 ok 0.3000 25.0 100 MB KL/size runs/10"
    )
    assert "Run 4 failed: It broke." in said
    page = Page("runs/report.html")
    assert (page.count("mark best"), page.count("mark")) == (5, 3)
    assert (page.count("node cached"), page.count("node ran")) == (10, 5)
    assert page.count("panel over") == 1
    assert "budget 500 MB" in page.text


def test_timings_of_different_devices_are_not_ranked_together(capsys):
    save("runs/0", "int8", 0.01, 900, 2, device="H100")
    save("runs/1", "int4", 0.3, 20, 1)
    save("runs/2", "awq", 0.1, 30, 1)
    assert report.main(["runs", "--csv", "out/table.csv"]) == 0
    assert [line["best_trade_off"] for line in lines_of("out/table.csv")] == [
        "size",
        "",
        "speed size",
    ]
    assert "compared apart: 0 | 1, 2" in capsys.readouterr().out
    assert not list(Path().rglob("*.html"))


def test_a_users_text_stays_text(capsys):
    odd = {NASTY: StageRecord("failed", 1, 5, reason=NASTY), "shard": StageRecord("ran")}
    save("-runs/0", NASTY, 0.1, 1, 1, device=NASTY, source=ModelRevision(NASTY, NASTY))
    save("-runs/1", "none", 0, 0, 0, stages=odd, error=NASTY, hardware={NASTY: NASTY})
    save("-runs/2", "int8", NASTY, [NASTY], NASTY)
    assert report.main(["--", "-runs"]) == 0
    assert "\x1b" not in capsys.readouterr().out

    page = Page("-runs/report.html")
    assert NASTY in page.text
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.tags}
    assert all(attributes.get("href", "#")[0] == "#" for _, attributes in page.tags)

    lines = lines_of("-runs/report.csv")
    assert lines[1]["error"].startswith("'=1+1;'@SUM")
    cells = [part for line in lines for cell in line.values() for part in cell.split(";")]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_the_first_format_opens_and_a_damaged_record_is_named(capsys):
    for name, text in (("old", json.dumps(FIRST_FORMAT)), ("cut", '{"format'), ("other", "{}")):
        Path("runs", name).mkdir(parents=True)
        Path("runs", name, "result.json").write_text(text)
    assert report.main(["runs"]) == 1
    assert [line["weight_bytes"] for line in lines_of("runs/report.csv")] == ["42000000"]
    assert "peak 118 MB" in Page("runs/report.html").text
    complaints = capsys.readouterr().err
    assert "cut/result.json cannot be read" in complaints
    assert "other/result.json is not the record" in complaints


def test_only_an_earlier_report_is_replaced(capsys):
    save("run", "none", 0, 1, 1)
    assert report.main(["run"]) == report.main(["run"]) == 0
    Path("mine.html").write_text("my notes")
    with pytest.raises(ShardwrightError, match="left alone"):
        report.main(["run", "--html", "mine.html"])
    assert Path("mine.html").read_text() == "my notes"
    with pytest.raises(ShardwrightError, match="is no folder"):
        report.main(["nowhere"])
    capsys.readouterr()
    report.main(["run", "--csv", "-"])
    assert capsys.readouterr().out.encode() == Path("run/report.csv").read_bytes()


def test_the_graph_has_branches_and_no_implied_arrow():
    needs = {"a": (), "b": ("a",), "c": ("a",), "d": ("a", "b", "c")}
    graph = charts.graph({name: StageRecord("ran", needs=one) for name, one in needs.items()})
    a, b, c, d = graph.nodes
    assert a.x < b.x == c.x < d.x
    assert b.y != c.y
    assert len(graph.edges) == 4
