"""The framework, in real processes, with stages of a user's own."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from cluster import wait_until
from harness import statuses

STAGES = """
import os, sys, time
from pathlib import Path

def first(context, word):
    with open("calls", "a") as calls:
        calls.write("first\\n")
    (context.output / "word").write_text(word.lower())
    return {"pid": 0, "loaded": sorted({"torch", "mpi4py"} & set(sys.modules))}

def piece(path):
    while Path("hold").exists() and path.name == "b" and path.parent.name == "rank-1":
        path.write_text("half")
        Path("holding").write_text(str(os.getpid()))
        time.sleep(0.05)
    if Path("fail").exists() and path.parent.name == "rank-1":
        raise ValueError("no good")
    with open("calls", "a") as calls:
        calls.write(f"{path.parent.name}/{path.name}\\n")
    path.write_text(path.name)

def second(context):
    context.write_files({"a": piece, "b": piece})
    word = (context.inputs["first"].path / "word").read_text()
    return {"word": word, "mpi": "mpi4py.MPI" in sys.modules}
"""
RECIPE = """
pipeline:
  stages:
    download: null
    convert: null
    quantize: null
    shard: null
    build: null
    validate: null
    benchmark: null
    first: {_target_: mine.first, settings: {word: Hello}}
    second: {_target_: mine.second, needs: [first], ranks: 2}
"""


@pytest.fixture
def run(real):
    Path("mine.py").write_text(STAGES)
    Path("config.yml").write_text(RECIPE)
    return lambda *words: real.run("config.yml", "until=null", *words)


def calls():
    lines = Path("calls").read_text().split()
    Path("calls").write_text("")
    return sorted(lines)


def test_stages_are_cached_by_what_affects_them(run):
    record = run()
    assert record.stages["first"].metrics["loaded"] == []
    assert record.stages["second"].metrics == {"ranks": [{"word": "hello", "mpi": True}] * 2}
    assert record.stages["second"].peak_rss_bytes > 10e6
    assert statuses(run()) == {"first": "cached", "second": "cached"}
    assert statuses(run("force=second")) == {"first": "cached", "second": "ran"}
    assert statuses(run("pipeline.stages.first.settings.word=HELLO")) == {
        "first": "ran",
        "second": "cached",
    }
    assert statuses(run("pipeline.stages.first.settings.word=other")) == {
        "first": "ran",
        "second": "ran",
    }
    Path("mine.py").write_text(STAGES + "# edited")
    assert statuses(run()) == {"first": "ran", "second": "ran"}


def test_one_rank_at_a_time_needs_no_mpi(run, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_MPIEXEC", "no-such-launcher")
    assert "Several ranks need no-such-launcher" in run().error
    assert run("launcher=serial").stages["second"].metrics["ranks"][1]["mpi"] is False


def test_a_launcher_of_another_mpi(run, monkeypatch):
    launcher = Path("launcher").absolute()
    launcher.write_text('#!/bin/sh\n[ "$1" = --version ] && exit\nshift 2\n"$@"\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("SHARDWRIGHT_MPIEXEC", str(launcher))
    assert "2 ranks were started but MPI sees 1" in run().error


def test_mpi4py_with_no_library(run, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "no-such-library.so")
    assert "found no MPI library" in run().error
    assert not Path("calls").exists()
    assert run("until=first").stages["first"].status == "ran"


def test_a_rank_that_raises(run, real):
    Path("fail").touch()
    assert "second failed: rank 1: ValueError: no good" in run().error
    result = json.loads(Path("run-1/result.json").read_text())
    assert (result["status"], result["stages"]["second"]["status"]) == ("failed", "failed")
    assert "Traceback" in Path("run-1/second.log").read_text()


@pytest.mark.parametrize("victim", ["rank", "parent", "interrupt"])
def test_a_killed_run_resumes_and_leaves_no_process(run, real, victim):
    Path("hold").touch()
    parent = subprocess.Popen(
        real.command_line("config.yml"),
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(
        lambda: Path("holding").exists() and list(Path().glob("store/second/*/journal/rank-0"))
    )
    family = psutil.Process(parent.pid).children(recursive=True)
    if victim == "rank":
        wait_until(
            lambda: (pid := Path("holding").read_text()) and not os.kill(int(pid), signal.SIGKILL)
        )
    else:
        parent.send_signal(signal.SIGKILL if victim == "parent" else signal.SIGINT)
    errors = parent.communicate(timeout=60)[1]
    assert parent.returncode
    assert "Traceback" not in errors
    assert victim != "rank" or "Rank 1 was killed" in errors
    wait_until(
        lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family)
    )
    Path("hold").unlink()
    calls()
    assert (run().stages["second"].artifact / "rank-1/b").read_text() == "b"
    assert calls() == ["rank-1/b"]
    assert not list(Path().glob("store/*/*.draft"))


def test_runs_at_once_share_the_work(run, real):
    runs = [
        subprocess.Popen(real.command_line("config.yml"), stdout=subprocess.DEVNULL)
        for _ in range(4)
    ]
    assert [one.wait(120) for one in runs] == [0] * 4
    assert calls() == ["first", "rank-0/a", "rank-0/b", "rank-1/a", "rank-1/b"]
    assert len(list(Path().glob("outputs/*/*/result.json"))) == 4


def test_a_damaged_artifact_is_made_again(run):
    (run().stages["first"].artifact / "word").write_text("jello")
    assert statuses(run()) == {"first": "ran", "second": "cached"}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("pipeline.stages.second.needs=[frist]", "no stage 'frist'. Did you mean 'first'?"),
        ("pipeline.stages.first.needs=[second]", "cycle: first -> second -> first"),
        ("pipeline.stages.first.need=[second]", "Did you mean 'pipeline.stages.first.needs'?"),
        ("pipeline.stages.second._target_=yours.second", "no module 'yours'"),
        ("force=secnod", "Did you mean 'second'?"),
    ],
)
def test_a_wrong_graph_is_refused_before_any_work(run, real, word, message):
    assert message in real.refusal("config.yml", "until=null", word)
    assert not Path("calls").exists()
