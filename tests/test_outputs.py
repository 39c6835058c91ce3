"""`output`: what it may replace, what it shares with the store, and how it changes."""

import ctypes
import errno
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from harness import statuses, weights_of
from huggingface_hub import constants

from shardwright import ShardwrightError
from shardwright.cli import disk, run
from shardwright.cli.outputs import Output
from shardwright.engines import publishing
from shardwright.engines.folder import open_manifest
from shardwright.system import files, renaming, resources

EXPORT = ("pipeline=export", "until=null")
RELEASED = sorted(Path(__file__).parent.glob("released/0.2.0/**/engine.json"))


def snapshot(folder):
    return {name: Path(folder, name).read_bytes() for name in files.files_under(Path(folder))}


def inodes(folder, pattern="*"):
    return {path.stat().st_ino for path in Path(folder).rglob(pattern) if path.is_file()}


def flip(path):
    """Change one bit, and keep the size and the mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_output_never_touches_an_input(shop, llama, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(shop.folder / "hub"))
    shop.build(*EXPORT, "output=m")
    artifact = shop.build("store=other").stages["shard"].artifact
    Path("alias").symlink_to("m")
    Path("loop").symlink_to("loop")
    Path("links").mkdir()
    for path in Path("m").iterdir():
        Path("links", path.name).symlink_to(path.absolute())
    before = snapshot("m")
    for words, message in [
        ("model.source=m output=m", "is model.source"),
        ("model.source=alias output=./m/", "is model.source"),
        ("model.source=m output=alias", "is model.source"),
        ("model.source=links output=m", "holds what a link in model.source leads to"),
        ("output=model/int8", "lies in model.source"),
        ("validate.text=m/config.json output=m", "holds validate.text"),
        ("quantize.calibration=m/config.json output=m", "holds quantize.calibration"),
        ("pipeline.stages.export.files=[m/config.json] output=m", "a file of the stage export"),
        ("output=m/inner", "lies in an engine, an export or an artifact"),
        (f"output={artifact}/inner", "lies in an engine, an export or an artifact"),
        ("output=loop", "Too many levels of symbolic links"),
        ("output=store/mine", "lies in the store"),
        ("output=new store=new/store", "holds the store"),
        ("output=hub/models--a--b", "lies in the Hub's cache"),
    ]:
        assert message in shop.refusal(*EXPORT, "quantize=int8", *words.split()), words
    assert "is the run's folder" in shop.refusal(f"output=run-{shop.runs + 1}")
    assert snapshot("m") == before


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda: Path("engine/data").symlink_to("../model"), "data"),
        (lambda: Path("engine/rank-0/empty").mkdir(), "rank-0/empty"),
        (lambda: Path("engine/README.md").write_text("mine"), "README.md"),
        (lambda: tiny.edit_json(Path("engine/engine.json"), note="mine"), "engine.json"),
        (lambda: tiny.edit_json(Path("engine/engine.json"), drop=["checksum"]), "engine.json"),
        (lambda: Path("engine/tokenizer/tokenizer.json").write_text("{}"), "tokenizer/tokenizer"),
        (lambda: flip(Path("engine/rank-0/head.safetensors")), "rank-0/head.safetensors"),
    ],
)
def test_what_a_user_added_or_edited_is_kept(shop, llama, change, name):
    shop.build()
    change()
    before = snapshot("engine")
    assert f"holds {name}" in shop.refusal("quantize=int8")
    assert f"holds {name}" in shop.refusal()
    assert snapshot("engine") == before


def test_a_model_card_stays_with_its_export(shop, llama):
    shop.build(*EXPORT)
    Path("engine/README.md").write_text("mine")
    Path("engine").chmod(0o700)
    shop.build(*EXPORT, "quantize=int8")
    assert "quantization_config" in Path("engine/config.json").read_text()
    assert Path("engine/README.md").read_text() == "mine"
    assert Path("engine").stat().st_mode & 0o777 == 0o700
    assert "holds README.md" in shop.refusal()


@pytest.mark.parametrize("words", [(), EXPORT], ids=["engine", "export"])
def test_no_two_outputs_share_an_inode(shop, llama, words):
    shop.build(*words, "output=a")
    assert inodes("a") & inodes("store") == inodes("a", "*.safetensors")
    shop.build(*words, "output=b")
    assert not inodes("b") & (inodes("a") | inodes("store"))
    first = {name: inodes(name) for name in "ab"}
    for name in "ab":
        shop.build(*words, f"output={name}")
        assert inodes(name) == first[name]
        shop.build(*words, f"output={name}", "limits.max_seq_len=99")
        assert inodes(name, "*.safetensors") <= first[name]  # nothing is copied again

    sound = snapshot("b")
    flip(next(Path("a").rglob("*.safetensors")))
    shutil.rmtree("a")
    assert "ran" in statuses(shop.build(*words, "output=c", "limits.max_seq_len=99")).values()
    assert snapshot("b") == sound
    for name, data in snapshot("c").items():
        assert data == sound[name] or name in ("engine.json", "shardwright.json")


def test_outputs_that_shared_their_files_are_parted(shop, llama):
    shop.build("output=a")
    shutil.copytree("a", "b", copy_function=os.link)
    shop.build("output=b")
    assert not inodes("a") & inodes("b")


@pytest.mark.parametrize("engine", RELEASED, ids=lambda p: p.parent.name)
def test_a_released_engine_is_recognised_and_replaced(shop, llama, engine):
    shutil.copytree(engine.parent, "engine")
    shop.build("parallel.tp=3")
    assert open_manifest(Path("engine")).parallel.tp == 3


def test_the_output_changes_only_when_every_stage_has_passed(shop, llama, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    weights = weights_of(shop.build().engine)
    Path("gate.py").write_text(
        "import shardwright\ndef check(context): raise shardwright.ShardwrightError('rejected')"
    )
    gate = "pipeline.stages.gate={_target_:gate.check,needs:[build]}"
    assert "rejected" in shop.refusal(gate, "until=gate", "quantize=int8")
    assert weights_of("engine") == weights


def test_the_output_is_exchanged_in_one_step(shop, llama, monkeypatch):
    shop.build()
    renamed = []
    rename = os.rename
    monkeypatch.setattr(os, "rename", lambda old, new: (renamed.append(old), rename(old, new)))
    monkeypatch.setattr(renaming, "_rename_twice", None)
    shop.build("parallel.tp=2")
    assert shop.folder / "engine" not in map(Path, renamed)
    assert open_manifest(Path("engine")).parallel.tp == 2


def test_a_file_system_that_cannot_exchange(shop, llama, monkeypatch):
    def unsupported(*arguments):
        ctypes.set_errno(errno.EINVAL)
        return -1

    shop.build()
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: SimpleNamespace(renameat2=unsupported))
    weights = weights_of(shop.build("parallel.tp=2").engine)
    assert open_manifest(Path("engine")).parallel.tp == 2
    with pytest.raises(FileNotFoundError):
        renaming.replace_folder(Path("absent"), Path("engine"), Path("aside"))
    Path(".engine.shardwright").mkdir()
    Path("engine").rename(".engine.shardwright/old")  # as a power cut between the renames leaves it
    shop.refusal("parallel.tp=7")
    assert weights_of("engine") == weights
    assert not list(Path().glob(".engine*"))


def test_the_jobs_of_a_sweep_spare_each_other(shop, llama, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shardwright"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    common = ["-m", "store=store", "launcher=serial"]
    sweep = ["model.source=model", "until=build", "parallel.tp=1,2", "output=${quantize.method}"]
    assert run.main([*common, *sweep]) == 1
    assert "is also that of job 0" in capsys.readouterr().err
    assert open_manifest(Path("none")).parallel.tp == 1

    shop.build(*EXPORT, "output=exports/0")
    before = snapshot("exports/0")
    sweep = ["model.source=model,exports/0", "pipeline=export", "quantize=int8", "output=exports"]
    assert run.main([*common, *sweep]) == 1
    assert snapshot("exports/0") == before


def test_the_disk_is_checked_by_file_system(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "/home/hub")
    monkeypatch.setattr(resources, "file_system", lambda path: path.parts[1])
    monkeypatch.setattr(resources, "free_disk", lambda path: 10e9)

    def shortages(store, output, **gigabytes):
        sizes = {stage: size * 10**9 for stage, size in gigabytes.items()}
        found = disk.shortages(sizes, Path(store), Output(Path(output), False), {}, 0)
        return [sentence.split(" has ")[0].removeprefix("The build needs ") for sentence in found]

    assert shortages("/data/store", "/data/out", download=6, shard=6) == []
    assert shortages("/home/store", "/home/out", download=6, shard=6) == [
        "12.00 GB of disk, and /home/store"
    ]
    assert shortages("/data/store", "/home/out", download=6, shard=6) == [
        "12.00 GB of disk, and /home/hub"
    ]
    assert shortages("/data/store", "/usb/out", shard=11, validate=1) == [
        "12.00 GB of disk, and /data/store",
        "11.00 GB of disk, and /usb/out",
    ]


def test_a_second_output_needs_room_for_its_copy(shop, llama, monkeypatch):
    size = shop.build().metrics("shard")["ranks"][0]["bytes"]
    monkeypatch.setattr(resources, "free_disk", lambda path: size - 1)
    shop.build("limits.max_seq_len=99")
    assert "of disk" in shop.refusal("output=second")
    assert "The build needs" in shop.refusal("output=second", "limits.max_seq_len=98")
    assert not Path("second").exists()


def test_a_mount_point_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", tmp_path.samefile)
    with pytest.raises(ShardwrightError, match="mount point"):
        publishing.check_replaceable(tmp_path, "engine.json")
