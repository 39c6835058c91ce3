"""Kills, hangs and full disks, and runs that get in each other's way."""

import contextlib
import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chores
import psutil
import pytest
import tiny
from cluster import OPEN_MPI, needs_namespaces, needs_open_mpi, wait_until
from harness import weights_of

from shardwright import Engine, ShardwrightError
from shardwright.system import cleanup, locks


def two_ranks(real, *words):
    return real.run(chores.recipe(work={"ranks": 2}), "until=null", *words)


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_kills_at_random_moments(tmp_path):
    script = Path(__file__).parents[1] / "benchmarks/kills.py"
    command = [sys.executable, script, tmp_path, "--seeds", "0:5", "--until", "build"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "5 kills resumed to identical weights" in done.stdout, done.stderr


@pytest.mark.parametrize("mpi", ["mpich", pytest.param("open-mpi", marks=needs_open_mpi)])
def test_a_kill_names_the_stage_the_rank_its_memory_and_the_setting(real, monkeypatch, mpi):
    for name, value in OPEN_MPI.items() if mpi == "open-mpi" else ():
        monkeypatch.setenv(name, value)
    Path("kill-work-1").touch()
    Path("hold-work-0").touch()
    error = two_ranks(real).error
    assert error.startswith("work failed: Rank 1 was killed")
    assert 100 < int(error.partition("It had reached ")[2].partition(" MB")[0]) < 300
    assert "memory.host" in error


def test_a_rank_that_hangs_times_out_and_one_that_computes_does_not(real):
    Path("stop-work-1").touch()
    assert "Rank 1 hangs" in two_ranks(real, "launcher.idle_timeout=3").error
    assert is_gone(int(Path("began-work-1").read_text()))
    Path("stop-work-1").rename("compute-work-1")
    Path("began-work-0").unlink()
    assert two_ranks(real, "launcher.idle_timeout=3").status == "ok"
    assert not Path("began-work-0").exists()


def test_a_rank_that_spins_meets_the_stage_timeout(real):
    Path("spin-work-0").touch()
    error = two_ranks(real, "launcher=serial", "launcher.stage_timeout=1").error
    assert "Rank 0 was still running after 1 s" in error


@pytest.mark.parametrize("ending", ["return", "raise", signal.SIGTERM, signal.SIGKILL])
def test_a_secret_in_a_stages_settings_reaches_no_disk(real, monkeypatch, ending):
    monkeypatch.setenv("MY_TOKEN", chores.SECRET)
    Path("hold-work-0").touch()
    leak = {**chores.LEAK, "settings": chores.LEAK["settings"] | {"padding": "x" * 200_000}}
    with Path("console").open("w") as console:
        command = real.command_line(chores.recipe(work=leak))
        run = subprocess.Popen(command, stdout=console, stderr=console)
    wait_until(lambda: chores.files_holding("child ${oc.env:MY_TOKEN}", "outputs"))
    wait_until(Path("began-work-0").exists)
    holders = chores.commands_holding(chores.SECRET_CORE)
    holders += chores.files_holding(chores.SECRET_CORE, "store", "outputs")
    if isinstance(ending, str):
        Path(ending).touch()
        Path("hold-work-0").unlink()
    else:
        run.send_signal(ending)
    assert (run.wait(60) == 0) == (ending == "return")
    assert holders + chores.files_holding(chores.SECRET_CORE, "store", "outputs") == []
    assert chores.SECRET_CORE not in Path("console").read_text()
    if ending == "return":
        work = real.last_result()["stages"]["work"]
        assert work["metrics"]["reversed"][::-1] == chores.SECRET
        assert Path(work["artifact"], "file").read_text() == "200000"
    if ending == "raise":
        assert "${oc.env:MY_TOKEN} was refused" in real.last_result()["error"]


def test_a_survey_that_raises_does_not_show_its_secret(real, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", chores.SECRET)
    recipe = chores.recipe(work={**chores.LEAK, "survey": "chores.leaky_survey"})
    assert "KeyError: '${oc.env:MY_TOKEN}'" in real.refusal(recipe, "until=null")
    assert "in leaky_survey" in Path("run-1/work.log").read_text()
    assert not chores.files_holding(chores.SECRET_CORE, "run-1")


def engine_ranks():
    family = psutil.Process().children(recursive=True)
    return [one for one in family if one.cmdline()[:1] == [sys.executable] and not one.children()]


@pytest.mark.parametrize(
    ("sent", "message"),
    [(signal.SIGKILL, "Rank [01] of the engine was killed"), (signal.SIGSTOP, "engine hangs")],
)
def test_an_engine_whose_rank_dies_or_hangs(real, llama, sent, message):
    with Engine.load(real.build("parallel.tp=2", "launcher=serial").engine) as engine:
        ranks = [
            rank for rank in engine_ranks() if "shardwright.runtime.rank_process" in rank.cmdline()
        ]
        segments = [one.path for one in ranks[0].memory_maps() if "/dev/shm/mpich" in one.path]
        assert not any(map(os.path.exists, segments))
        engine._replicas._executor._timeout = 1 if sent == signal.SIGSTOP else 60
        ranks[1].send_signal(sent)
        with pytest.raises(ShardwrightError, match=message):
            engine.generate("a")
        assert all(is_gone(rank.pid) for rank in ranks)


def test_the_next_job_clears_what_a_killed_one_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cleanup, "_SHARED_MEMORY", shared := tmp_path / "shm")
    shared.mkdir()
    (tmp_path / "shardwright-notes").mkdir()
    with cleanup.private_folder() as alive:
        (dead := tmp_path / f"shardwright-{uuid.uuid4().hex[:16]}").mkdir()
        dead.with_suffix(".lock").touch()
        for name in ("mpich_shm_1_0", "mpich_shm_2_0", "another_program"):
            (shared / name).write_text("data")
        with (shared / "mpich_shm_2_0").open("r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0)
        with mapping:
            cleanup.sweep()
        assert sorted(os.listdir(shared)) == ["another_program", "mpich_shm_2_0"]
        assert alive.exists()
    assert sorted(os.listdir(tmp_path)) == ["shardwright-notes", "shm"]


def test_a_lock_excludes_although_its_file_comes_and_goes(tmp_path):
    def add(_):
        with locks.held(tmp_path / "lock", "waiting"):
            count = int((tmp_path / "count").read_text())
            (tmp_path / "count").write_text(str(count + 1))

    (tmp_path / "count").write_text("0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(200)))
    assert (tmp_path / "count").read_text() == "200"
    assert os.listdir(tmp_path) == ["count"]


def test_a_timed_stage_has_its_host_to_itself(real):
    def start(name, **body):
        Path(f"hold-{name}-0").touch()
        recipe = chores.recipe(f"{name}.yaml", **{name: {"settings": {"name": name}, **body}})
        return subprocess.Popen(real.command_line(recipe), stderr=subprocess.PIPE, text=True)

    early = start("early")
    wait_until(Path("began-early-0").exists)
    timing = start("timing", survey="chores.timed")
    assert "timing: waiting for the other stages" in timing.stderr.readline()
    late = start("late")
    assert "late: waiting for a timed stage" in late.stderr.readline()
    assert not Path("began-timing-0").exists()
    Path("hold-early-0").unlink()
    wait_until(Path("began-timing-0").exists)
    assert early.wait() == 0
    assert not Path("began-late-0").exists()
    Path("hold-timing-0").unlink()
    Path("hold-late-0").unlink()
    assert (timing.wait(), late.wait()) == (0, 0)


@needs_namespaces
def test_a_full_disk(real):
    """The plan sees room, and then a stage that stands for another user takes it."""
    tiny.save("llama", real.folder / "model", num_hidden_layers=6)
    Path("disk").mkdir()
    Path("fill.py").write_text(
        "import os\n"
        "def run(context):\n"
        "    os.system('[ -e ../filled ] || { head -c 100m /dev/zero >ballast; touch ../filled; '\n"
        "              'truncate -s -900k ballast; }')\n"
    )
    stages = {"fill": {"_target_": "fill.run"}, "shard": {"needs": ["convert", "quantize", "fill"]}}
    Path("recipe.yaml").write_text(json.dumps({"pipeline": {"stages": stages}}))
    script = """mount -t tmpfs -o size=8m tmpfs disk && cd disk
        "$@" 2>../errors; echo $? >../status; cp outputs/*/*/result.json ..
        find store -name '*.safetensors' -printf '%f %i %T@\\n' >../kept
        rm ballast; "$@" && cp -r engine ../resumed
        find engine -name '*.safetensors' -printf '%f %i %T@\\n' >../final"""
    words = ("../recipe.yaml", "model.source=../model", "parallel.tp=2", "output=engine")
    command = real.command_line(*words, "until=build")
    subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", *command], check=True)
    assert Path("status").read_text() == "1\n"
    assert "shard failed: The disk is full" in Path("errors").read_text()
    assert "Traceback" not in Path("errors").read_text()
    assert json.loads(Path("result.json").read_text())["stages"]["shard"]["status"] == "failed"
    assert set(Path("kept").read_text().splitlines()) < set(Path("final").read_text().splitlines())
    assert weights_of("resumed") == weights_of(real.build("parallel.tp=2").engine)
