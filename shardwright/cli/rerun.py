"""`shardwright rerun`: repeat a recorded run, and say what came out differently."""

import argparse
import copy
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from shardwright.cli import recipes, run, summary
from shardwright.pipelines.records import RESULT, RunRecord
from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.reporting import differences, runs

_PATHS = ("model.source", "validate.text", "quantize.calibration", "launcher.hostfile", "store")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    old, words = _read(options.folder), options.settings
    for word in words:
        if "=" not in word and not word.startswith("~"):
            raise ShardwrightError(f"After the run's folder come KEY=VALUE settings, not '{word}'.")
    try:
        recipe = _recipe(old, changed={word.partition("=")[0].lstrip("+") for word in words})
    except (KeyError, TypeError, AttributeError):
        raise ShardwrightError(f"The config in {options.folder / RESULT} is damaged.") from None
    removals = [word for word in old.origin.overrides if word.startswith("~pipeline.")]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "recorded.yaml")).write_text(yaml.safe_dump(recipe, sort_keys=False))
        invocation = recipes.prepare([str(path), *removals, *words], sweeping=False)
    search = tuple(dict.fromkeys([*old.origin.search, Path.cwd()]))
    (new,) = run.launch([], replace(invocation, search=search), words)
    verdict = differences.weights(old, new)
    summary.print_rerun(old, new, verdict)
    return int(new.status != "ok" or verdict.identical is False)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardwright rerun",
        description="Run every stage of a recorded run again, and compare the two.",
        epilog="The exit status is 1 if the run fails or its weights differ.",
    )
    parser.add_argument("folder", type=Path, metavar="RUN_DIR", help=f"the folder with {RESULT}")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="changes to its config")
    return parser


def _read(folder: Path) -> RunRecord:
    if not (folder / RESULT).exists() and (below := next(runs.folders_under(folder), None)):
        raise ShardwrightError(f"{folder} is not one run. Name one of its runs, such as {below}.")
    record = runs.read(folder).record
    if not record.config:
        raise ShardwrightError(f"{folder} holds no config to repeat. {record.error or ''}".strip())
    return record


def _recipe(old: RunRecord, changed: set[str]) -> dict[str, Any]:
    """The recorded config, set to do all its work again and to leave the first engine alone."""
    config: dict[str, Any] = copy.deepcopy(old.config) | {"force": "all", "output": None}
    if old.source and _COMMIT.fullmatch(old.source.revision) and "model.source" not in changed:
        config["model"]["revision"] = old.source.revision
    if old.origin.directory and old.origin.directory != Path.cwd():
        _anchor_paths(config, old.origin.directory)
    if not Path(config["store"] or ".").expanduser().is_dir():
        del config["store"]  # it was on another machine
    for stage in filter(None, config["pipeline"]["stages"].values()):
        if stage["_target_"].startswith("shardwright."):
            stage.pop("version", None)  # the store's keys must describe the code that runs now
    if old.started:  # or else nothing in it has been resolved
        config = {
            key: value if key == "pipeline" else _literal(value) for key, value in config.items()
        }
    groups = [{group: option} for group, option in old.origin.choices.items()]
    chosen_anew = changed & old.origin.choices.keys()
    return {"defaults": groups} | {key: config[key] for key in config if key not in chosen_anew}


def _anchor_paths(config: dict[str, Any], directory: Path) -> None:
    """Make relative paths mean what they meant in the first run's working folder."""

    def anchored(value: Any) -> Any:
        there = isinstance(value, str) and value and (directory / value).exists()
        return str(directory / value) if there else value

    for path in _PATHS:
        section, _, key = path.rpartition(".")
        if key in (holder := config[section] if section else config):
            holder[key] = anchored(holder[key])
    for stage in filter(None, config["pipeline"]["stages"].values()):
        named, settings = stage.get("files", []), stage.get("settings")
        if isinstance(settings, dict):
            settings |= {key: anchored(value) for key, value in settings.items() if value in named}
        named[:] = map(anchored, named)


def _literal(value: Any) -> Any:
    """A resolved value that only looks like an interpolation must not be resolved again."""
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{(?!oc\.env:)", r"\1\1\\${", value)
    return value
