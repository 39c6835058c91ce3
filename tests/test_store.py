"""`shardwright store`, and damage to what the store holds."""

import errno
import gc
import json
import os
import shutil
import subprocess
from pathlib import Path

import chores
import pytest
from cluster import wait_until
from harness import statuses, weights_of

from shardwright import Engine, ShardwrightError
from shardwright.backends.tensorrt.cache import CacheFile
from shardwright.cli import store as verb
from shardwright.pipelines.staging import StagingDir
from shardwright.system import files

KEY = "0123456789abcdef" * 2


@pytest.fixture
def store(capsys):
    def run(*words, status=0):
        gc.collect()  # the runs of this process are over
        capsys.readouterr()
        assert verb.main([*words, "store=store"]) == status
        return capsys.readouterr().out

    return run


def states(store):
    return sorted((entry["stage"], entry["state"]) for entry in json.loads(store("list", "--json")))


def flip(path, keep_time=False):
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (not keep_time)))


def test_prune_keeps_what_an_engine_was_built_from(shop, llama, store):
    shop.build("quantize=int8", "output=first")
    Path("first").rename("moved")
    shop.build("parallel.tp=2", "output=dropped")
    shutil.rmtree("dropped")
    unused = [("build", "unused"), ("quantize", "unused"), ("shard", "unused")]
    assert [state for state in states(store) if state[1] != "engine"] == unused
    assert "Would delete 3 of 8" in store("prune", "--dry-run")
    assert "Deleted 3 of 8" in store("prune")
    assert set(statuses(shop.build("quantize=int8", "output=moved")).values()) == {"cached"}
    assert "Deleted 5 of 5" in store("prune", "--all")
    assert list(files.files_under(Path("store"))) == []
    with Engine.load("moved") as engine:
        assert engine.generate("a", max_tokens=2, ignore_eos=True).finish_reason == "length"


def test_prune_touches_nothing_of_others(shop, llama, store):
    shard = shop.build("until=shard").stages["shard"].artifact
    theirs = [shard / "notes.txt", Path("store/notes.txt"), Path("store/shard/notes.txt")]
    theirs += [Path(f"store/other/{KEY}{rest}") for rest in ("/data", ".draft/data", ".lock")]
    theirs += [Path(f"store/shared/photos/{KEY}.jpg"), Path(f"outside/{KEY}/artifact.json")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("theirs")
    Path("store/link").symlink_to("../outside")
    Path(f"store/shard/{KEY}").symlink_to(f"../../outside/{KEY}")
    store("prune", "--all")
    assert [path.read_text() for path in theirs] == ["theirs"] * len(theirs)
    assert states(store) == [("shard", "foreign")]


def test_prune_spares_a_running_job_and_clears_a_killed_one(real, store):
    second = {"needs": ["first"], "settings": {"name": "second"}}
    command = real.command_line(chores.recipe(first={}, second=second))
    Path("hold-second-0").touch()
    with subprocess.Popen(command) as run:
        wait_until(Path("began-second-0").exists)
        assert "Deleted 0 of 2" in store("prune", "--all")
        assert states(store) == [("first", "running"), ("second", "running")]
        run.kill()
    assert states(store) == [("first", "unfinished"), ("second", "unfinished")]
    assert "Deleted 0 of 2" in store("prune")
    assert "Deleted 2 of 2" in store("prune", "--all")
    assert list(files.files_under(Path("store"))) == []


def test_prune_after_a_full_disk_loses_no_finished_work(shop, llama, store, monkeypatch):
    shop.build("quantize=int4", "until=quantize")
    finish_file, written = StagingDir.finish_file, []

    def until_full(staging, name, result=None):
        if name.startswith("rank-1/"):
            raise OSError(errno.ENOSPC, "No space left on device")
        finish_file(staging, name, result)
        written.append(name)

    words = ("quantize=int8", "parallel.tp=2")
    with monkeypatch.context() as patch:
        patch.setattr(StagingDir, "finish_file", until_full)
        assert "`shardwright store prune`" in shop.refusal(*words)
    shop.build("quantize=int8", "until=quantize")  # another pipeline's end releases nothing
    assert "Deleted 1 of 5" in store("prune")
    (draft,) = Path("store/shard").glob("*.draft")
    kept = {path.name: path.stat().st_mtime_ns for path in draft.glob("files/*/*")}
    assert len(kept) == len([name for name in written if name.startswith("rank-0/")]) > 0

    assert list(statuses(shop.build(*words)).values()) == ["cached"] * 3 + ["ran"] * 2
    assert {path.name: path.stat().st_mtime_ns for path in Path("engine/rank-0").iterdir()} == kept
    shutil.rmtree("engine")
    assert "Deleted 5 of 5" in store("prune")


def test_tensorrts_plans_are_listed_and_pruned(shop, store):
    plan = CacheFile.of(Path("store"), "plan", "a key")
    with plan.held():
        plan.write(b"a plan")
        assert "Deleted 0 of 1" in store("prune")
    (interrupted := Path(f"store/build/{KEY}.draft")).mkdir(parents=True)
    store("prune")
    assert plan.read() == b"a plan"
    shutil.rmtree(interrupted)
    assert states(store) == [("tensorrt", "unused")]
    assert "Deleted 1 of 1" in store("prune")
    assert list(files.files_under(Path("store"))) == []


def test_a_second_user_of_a_store_gets_the_remedy(shop, llama, store, monkeypatch):
    """Root ignores modes, so the refusal is played."""
    shop.build()
    really_open = os.open

    def denied(path, flags, *rest, **options):
        if flags & os.O_CREAT and "/store/" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return really_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", denied)
    assert "Use a store of your own, with store=DIR" in shop.refusal()
    with pytest.raises(ShardwrightError, match="umask 002"):
        store("prune", "--all")


def test_an_edit_through_an_engines_link(shop, llama, store):
    weights = weights_of(shop.build().engine)
    flip(edited := next(Path("engine/rank-0").glob("*.safetensors")))
    with pytest.raises(ShardwrightError, match=edited.name):
        Engine.load("engine")
    assert ("shard", "damaged") in states(store)
    shutil.rmtree("engine")
    ran = [name for name, status in statuses(shop.build()).items() if status == "ran"]
    assert (ran, weights_of("engine")) == (["shard"], weights)


def test_verify_finds_what_kept_its_size_and_time(shop, llama, store):
    weights = weights_of(shop.build().engine)
    assert "none damaged" in store("verify")
    flip(rotten := next(Path().glob("store/shard/*/rank-0/*.safetensors")), keep_time=True)
    assert f"{rotten} is damaged" in store("verify", status=1)
    shutil.rmtree("engine")
    assert statuses(shop.build())["shard"] == "ran"
    assert weights_of("engine") == weights
    assert "none damaged" in store("verify")


@pytest.mark.parametrize("harm", ["truncate", "delete", "metrics"])
def test_a_damaged_artifact_is_named_and_made_again(shop, llama, store, harm):
    shard = shop.build("until=shard").stages["shard"].artifact
    victim = next(shard.glob("rank-0/*"))
    if harm == "metrics":
        victim = shard / "artifact.json"
        victim.write_text(victim.read_text().replace('"layers": 2', '"layers": 3'))
    else:
        victim.unlink() if harm == "delete" else os.truncate(victim, 100)
    assert str(victim) in store("verify", status=1)
    assert statuses(shop.build("until=shard"))["shard"] == "ran"


def test_the_source_is_never_written_to(shop, llama, store):
    def stamps():
        return {path: files.stamp(path) for path in [Path("model"), *Path("model").iterdir()]}

    before = stamps()
    shop.build("quantize=int8", "parallel.tp=2")
    store("verify")
    store("prune", "--all")
    assert stamps() == before  # a hard link would show too, in the ctime


def test_a_store_that_does_not_exist(shop, store):
    assert "0 entries" in store("list")
    assert "Deleted 0" in store("prune")
    assert not Path("store").exists()
