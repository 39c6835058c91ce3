"""No token or password reaches the disk, wherever a user puts it."""

import json
import re
import sys
from pathlib import Path

import pytest

from shardwright import ShardwrightError
from shardwright.cli import recipes, report, run

TOKEN = "hf_" + "aB3" * 11
PLAIN = "correct-horse-7"
STAGE = "pipeline.stages.upload"
BUILD = ["model.source=model", "until=convert", "store=store", "launcher=serial"]


@pytest.fixture(autouse=True)
def hydra_in_process(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["shardwright"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")


def holders(secret):
    paths = (path for path in Path().rglob("*") if path.is_file())
    return [str(path) for path in paths if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "word",
    [
        f"{STAGE}.settings.token={PLAIN}",
        f"{STAGE}.settings={{login:{{apiKey:{PLAIN}}}}}",
        f"{STAGE}.settings.password={PLAIN},other",
        f"{STAGE}.settings.anything={TOKEN}",
        f"{STAGE}.settings.url='https://me:{PLAIN}@example.com'",
        f"{STAGE}.settings.url='https://example.com?access_token={PLAIN}'",
        f"{STAGE}.settings.token=${{oc.env:UNSET,{PLAIN}}}",
        f"{STAGE}.settings.anything=from-the-shell-1",
        f"model.revision={TOKEN}",
        f"launcher.options=[-genv,HF_TOKEN,{PLAIN}]",
        f"launcher.options=[-x,'HF_TOKEN={PLAIN}']",
        f"+hydra.job.env_set.HF_TOKEN={PLAIN}",
        "hydra.job.env_copy=[MY_TOKEN]",
        "model.overrides.note=${oc.env:MY_TOKEN}",
    ],
)
def test_a_typed_secret_is_refused_before_anything_is_written(shop, monkeypatch, word):
    monkeypatch.setenv("MY_TOKEN", "from-the-shell-1")
    with pytest.raises(ShardwrightError, match="environment") as refusal:
        run.main([*BUILD, word, "-m"])
    assert not re.search(f"{TOKEN}|{PLAIN}|from-the-shell", str(refusal.value))
    assert list(Path().iterdir()) == []


def test_a_secret_in_a_recipe_is_refused(shop):
    stage = {"_target_": "a.b", "settings": {"headers": {"Authorization": PLAIN}}}
    Path("recipe.yaml").write_text(json.dumps({"pipeline": {"stages": {"upload": stage}}}))
    assert f"{STAGE}.settings.headers.Authorization holds" in shop.refusal("recipe.yaml")


def test_ordinary_settings_are_not_taken_for_secrets(shop):
    Path("credentials.json").touch()
    settings = {
        "eos_token": "end_of_text",
        "token": "<|im_end|>",
        "max_tokens": 12345678,
        "tokenizer": "owner/name-3",
        "sort_key": "logit_error_limit",
        "columns": ["password", "username"],
        "credentials": "credentials.json",
        "secret_name": "production",
        "model": "owner/sk-llama-3-8b-instruct-int4",
        "commit": "a1" * 20,
        "url": "https://me:${oc.env:HOME}@example.com:8000",
        "api_key": "${oc.env:UNSET,null}",
    }
    stage = {"_target_": "a.b", "settings": settings}
    Path("recipe.yaml").write_text(json.dumps({"pipeline": {"stages": {"upload": stage}}}))
    assert (
        recipes.load(["recipe.yaml"]).chosen_stages()["upload"].settings.keys() == settings.keys()
    )


@pytest.mark.parametrize(
    ("variable", "word"),
    [
        ("MY_TOKEN", "model.revision={}"),
        ("MY_TOKEN", "model.source=absent/{}/model"),
        ("ANY_NAME", "quantize.column={}"),
        ("ANY_NAME", "parallel.tp={}"),
        ("ANY_NAME", "model.config.note={}"),
    ],
)
def test_a_secret_from_the_environment_in_any_key(shop, llama, monkeypatch, variable, word):
    monkeypatch.setenv(variable, PLAIN)
    word = word.format(f"${{oc.env:{variable}}}")
    run.main([*BUILD, word, "-m", "hydra.sweep.dir=sweep"])
    report.main(["sweep"])
    assert f"${{oc.env:{variable}}}" in Path("sweep/0/result.json").read_text()
    assert holders(PLAIN) == []


def test_a_report_does_not_repeat_a_token_of_an_older_record(shop, llama):
    run.main([*BUILD, "hydra.run.dir=old"])
    record = json.loads(Path("old/result.json").read_text())
    record["origin"]["overrides"].append(f"++{STAGE}.settings.token={PLAIN}")
    record["config"]["pipeline"]["stages"]["upload"] = {"settings": {"token": PLAIN}}
    Path("old/result.json").write_text(json.dumps(record))
    assert report.main(["old"]) == 0
    assert holders(PLAIN) == ["old/result.json"]
