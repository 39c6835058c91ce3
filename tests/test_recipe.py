"""The typed recipe, its messages and the schema that is made from it."""

import json
from pathlib import Path

import msgspec
import pytest
from hydra.core.config_store import ConfigStore

from shardwright import ShardwrightError
from shardwright.cli import recipes, summary
from shardwright.engines.recipe import Recipe
from shardwright.pipelines.records import StageRecord
from shardwright.reporting.record import BuildRecord


def test_the_published_schema_is_that_of_the_structs():
    """docs/recipes.md has the command that writes the file again."""
    schema = msgspec.json.schema(Recipe)
    assert json.loads((recipes.CONF / "schemas/config.json").read_text()) == schema
    for section in schema["$defs"].values():
        for name, rule in section["properties"].items():
            assert "$ref" in rule or "description" in json.dumps(rule), name


def test_overrides_take_any_keys():
    assert recipes.load([]).model.overrides == {}
    words = ["model.overrides.norm_head=true", "model.overrides={text_config:{head_dim:8}}"]
    assert recipes.load(words).model.overrides == {
        "norm_head": True,
        "text_config": {"head_dim": 8},
    }


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("parallel.tp=2.5", "parallel.tp cannot be 2.5. It is a whole number from 1 to 1024"),
        ("model.rope_theta=nan", "model.rope_theta cannot be nan. It is a number above 1"),
        ("benchmark.lengths=[[1,2],[3]]", "lengths.1 cannot be [3]. It is an [input, output] pair"),
        ("quantize.ignore=[1]", "quantize.ignore.0 cannot be 1. It is a list of patterns"),
        ("pipeline.stages.a.needs=[]", "pipeline.stages.a._target_ is missing"),
        ("pipeline.stages.shard.ranks=0", "pipeline.stages.shard.ranks cannot be 0"),
        ("pipeline.stages.shard.need=[]", "Did you mean 'pipeline.stages.shard.needs'?"),
        ("pipeline.stages.shard=3", "It is a mapping with the keys _target_, needs"),
        ("pipeline.stages._a=null", "It is a stage name"),
        ("gpu.name=mine", "gpu: A named card needs memory_mib"),
        ("gpu=h100", "Did you mean 'h100-80gb'?"),
        ("gpu=H20", "Did you mean 'h20-96gb'?"),
        ("gpu=a100", "Choose from: a100-40gb, a100-80gb."),
        ("gpu=rtx3090", "Choose from: a100-40gb, a100-80gb, a6000"),
        ("quantize=fp4", "Choose from: awq"),
        ("parallel.ep=2", "Choose from: parallel.tp, parallel.pp, parallel.dp."),
        ("export", "Did you mean 'pipeline=export'?"),
        ("run", "A build takes no verb"),
        ("import", "Choose from: "),
    ],
)
def test_a_mistake_names_the_right_remedy(word, message):
    with pytest.raises(ShardwrightError) as refusal:
        recipes.load([word])
    assert message in str(refusal.value)


def test_a_home_folder_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MY_STORE", "~/store")
    (path := tmp_path / "recipe.yaml").write_text(
        "validate: {text: ~/text}\nstore: ${oc.env:MY_STORE}\nhydra: {run: {dir: ~/run}}\n"
        "pipeline: {stages: {mine: {_target_: a.b, files: [~/file]}}}"
    )
    typed = ["model.source=~/m", "quantize.calibration=~/c", "launcher.hostfile=~/h", "output=~/o"]
    recipe = recipes.load([str(path), *typed])
    assert "~" not in json.dumps(recipe.as_dict())
    stages = recipe.chosen_stages()
    assert stages["download"].settings["source"] == f"{tmp_path}/m"
    assert stages["validate"].files == (f"{tmp_path}/text",)
    assert recipe.store_path == tmp_path / "store"
    assert ConfigStore.instance().load("_recipe_.yaml").node.hydra.run.dir == f"{tmp_path}/run"


def test_a_users_function_does_not_inherit_a_built_in_version():
    mine = "pipeline.stages.validate._target_=mine.check"
    assert recipes.load([mine]).chosen_stages()["validate"].version is None
    chosen = recipes.load([mine, "pipeline.stages.validate.version=70"]).chosen_stages()
    assert (chosen["validate"].version, chosen["shard"].version is None) == (70, False)


def test_the_summary_prints_every_note(capsys):
    stages = {
        "convert": StageRecord("cached", metrics={"notes": ["One.", "Two."]}),
        "build": StageRecord("ran", metrics={"ranks": [{"notes": ["Three."]}] * 2}),
    }
    summary.print_run(BuildRecord(stages=stages), Path())
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[1] for line in lines if line[:1] == ["note"]] == ["One.", "Two.", "Three."]
