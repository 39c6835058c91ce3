"""What a run keeps, how it is repeated, and sweeps whose jobs run elsewhere."""

import os
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import tiny
from harness import weights_of

from shardwright import ShardwrightError
from shardwright.cli import replay, report, rerun, run
from shardwright.reporting import runs
from shardwright.reporting.record import ModelRevision
from shardwright.system.seeds import SEEDS

BUILD = ["model.source=model", "until=build", "store=store", "launcher=serial", "output=engine"]
SECRET = 'hf_not"a_real_token_0123'
STAGE = """
def note(context, token, text):
    (context.output / "note").write_text(open(text).read())
    return {"url": f"https://me:{token}@example.com", "length": len(token)}
"""
RECIPE = """
pipeline:
  stages:
    validate: null
    benchmark: null
    note:
      _target_: noting.note
      needs: [shard]
      files: [words.txt]
      settings: {token: "${oc.env:MY_TOKEN}", text: words.txt}
"""


@pytest.fixture
def cli(shop, llama, monkeypatch, capsys):
    """Runs a verb in this process, and returns its status and its output, with single spaces."""
    monkeypatch.setattr(sys, "argv", ["shardwright"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setenv("SHARDWRIGHT_STORE", str(shop.folder / "usual-store"))

    def call(verb, *words):
        capsys.readouterr()
        return verb.main([*words]), re.sub(" +", " ", capsys.readouterr().out)

    return call


def record_in(folder):
    return runs.read(Path(folder)).record


def test_the_record(cli, shop):
    assert cli(run, *BUILD, "quantize=int8", "memory.host=2GB", "hydra.run.dir=first")[0] == 0
    record = record_in("first")
    assert record.config["quantize"]["method"] == record.origin.choices["quantize"] == "int8"
    assert record.source == ModelRevision(
        str(shop.folder / "model"), record.metrics("download")["revision"]
    )
    assert record.memory_budget_bytes == 2_000_000_000
    assert record.hardware["host"] == os.uname().nodename
    for name in ("torch", "hydra-core", "shardwright"):
        assert record.packages[name] == metadata.version(name)
    in_the_engine = {f"shard/{name}": digest for name, digest in weights_of("engine").items()}
    assert record.weights.items() >= in_the_engine.items() > {}.items()


def test_the_recorded_seeds_are_those_that_the_stages_draw_with(shop, monkeypatch):
    tiny.save("llama", shop.folder / "model")  # with no tokenizer, validate draws its tokens
    for stage, seed in (("validate", 11), ("benchmark", 12)):
        monkeypatch.setitem(SEEDS, stage, seed)
    drawn, default_rng = set(), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: drawn.add(seed) or default_rng(seed))
    small = ["validate.window=16", "benchmark.batch_sizes=[1]", "benchmark.lengths=[[2,2]]"]
    seeds = shop.build("until=null", *small).seeds
    assert drawn == {seeds["validate"], seeds["benchmark"]} == {11, 12}


def test_a_rerun_from_an_empty_store_and_another_folder(cli, shop, monkeypatch):
    cli(run, *BUILD, "quantize=int4", "parallel.tp=2", "hydra.run.dir=first")
    before = Path("engine/engine.json").stat()
    tiny.edit_json(Path("first/result.json"), packages=record_in("first").packages | {"torch": "1"})
    (shop.folder / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    status, said = cli(rerun, "../first", "store=empty", "hydra.run.dir=second")
    assert (status, said.splitlines()[-1]) == (0, "The weights are identical.")
    assert f"package torch 1 {metadata.version('torch')}" in said
    first, second = record_in("../first"), record_in("second")
    assert [stage.digest for stage in first.stages.values()] == [
        stage.digest for stage in second.stages.values()
    ]
    assert second.engine == Path.cwd() / "second/engine"
    assert Path("../engine/engine.json").stat() == before


def test_a_rerun_does_the_work_again_and_notices_other_weights(cli):
    cli(run, *BUILD, "quantize=int8", "~pipeline.stages.benchmark", "hydra.run.dir=first")
    status, said = cli(rerun, "first")
    assert (status, "cached" in said) == (0, False)
    assert "The settings and the environment are the same." in said
    assert "taken from the store" in cli(rerun, "first", "force=[]")[1]
    assert "none to compare" in cli(rerun, "first", "until=convert")[1]

    status, said = cli(rerun, "first", "quantize=fp8")
    assert (status, "DIFFER" in said, "quantize.method int8 fp8" in said) == (1, True, True)

    tiny.edit_weights(Path("model/model.safetensors"), lambda all: all["lm_head.weight"].add_(1))
    status, said = cli(rerun, "first")
    assert (status, "source revision" in said) == (1, True)
    assert re.search(r"DIFFER, in 1 of \d+ digests. The first is shard/rank-0/head", said)


def test_a_users_stage_is_repeated_and_its_secret_is_not_kept(cli, shop, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, text in (("noting.py", STAGE), ("recipe.yaml", RECIPE), ("words.txt", "one")):
        Path(name).write_text(text)
    assert cli(run, "recipe.yaml", *BUILD[::2], "hydra.run.dir=first")[0] == 0
    kept = [path for path in Path("first").rglob("*") if path.is_file()]
    assert not [path for path in kept if b"a_real_token" in path.read_bytes()]
    expected = {"url": "https://me:${oc.env:MY_TOKEN}@example.com", "length": len(SECRET)}
    assert record_in("first").metrics("note") == expected

    Path("words.txt").write_text("two")
    monkeypatch.chdir("first")
    status, said = cli(rerun, ".", "hydra.run.dir=second")
    assert (status, "file note/words.txt" in said, "note differs" in said) == (0, True, True)
    assert record_in("second").metrics("note") == expected


def test_a_path_like_an_interpolation_and_a_store_that_is_gone(cli, shop):
    Path("model").rename("${x}")
    Path("recipe.yaml").write_text("model: {source: '\\${x}'}")
    assert cli(run, "recipe.yaml", *BUILD[1:], "hydra.run.dir=first")[0] == 0
    shutil.rmtree("store")
    assert cli(rerun, "first")[0] == 0
    assert (Path("usual-store/shard").exists(), Path("store").exists()) == (True, False)


def test_an_export_is_repeated_and_compared(cli):
    cli(run, "model.source=model", "pipeline=export", "quantize=int8", "hydra.run.dir=first")
    status, said = cli(rerun, "first", "store=empty")
    assert (status, said.splitlines()[-1]) == (0, "The weights are identical.")
    assert "export identical" in said
    assert " MB " in cli(report, "first")[1]


def test_a_hub_source_is_pinned_to_its_commit(shop, llama):
    record = shop.build()
    record.source = ModelRevision("owner/name", "a1" * 20)
    assert replay.recipe(record, set())["model"]["revision"] == "a1" * 20
    assert replay.recipe(record, {"model.source"})["model"]["revision"] is None


def test_what_cannot_be_repeated(cli):
    cli(run, "parallel.tp=0", "hydra.run.dir=runs/refused")
    cli(run, *BUILD, "hydra.run.dir=broken")
    tiny.edit_json(Path("broken/result.json"), config={"store": None})
    for words, message in [
        (["model"], "not a run's folder"),
        (["runs"], "such as runs/refused"),
        (["runs/refused"], "no config to repeat"),
        (["broken"], "is damaged"),
        (["broken", "other.yaml"], "KEY=VALUE"),
    ]:
        with pytest.raises(ShardwrightError, match=message):
            cli(rerun, *words)


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_sweep_whose_jobs_run_in_other_processes(real, llama, launcher):
    Path("sweep/9").mkdir(parents=True)
    Path("sweep/9/result.json").write_text('{"format": 1, "status": "ok", "stages": {}}')
    words = ["-m", "model.source=model", "until=shard", "quantize=int8", "parallel.tp=1,7,2"]
    done = real.command(*words, f"hydra/launcher={launcher}", "hydra.sweep.dir=sweep")
    table = done.stdout[done.stdout.rindex("run  settings") :].split("\n\n")[0]
    assert [line.split()[:3] for line in table.splitlines()[1:]] == [
        ["0", "parallel.tp=1", "ok"],
        ["1", "parallel.tp=7", "failed"],
        ["2", "parallel.tp=2", "ok"],
    ]
    assert "Run 1 failed: parallel.tp=7 leaves a rank" in done.stdout
    assert done.returncode == 1
    shared = [record_in(f"sweep/{job}").stages["quantize"].status for job in (0, 2)]
    assert shared.count("ran") <= 1
