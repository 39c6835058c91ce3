"""Turning a run's record back into a recipe."""

import copy
import re
from collections.abc import Set
from pathlib import Path
from typing import Any

import yaml

from shardwright.cli import recipes
from shardwright.engines.recipe import PATH_KEYS
from shardwright.reporting import provenance
from shardwright.reporting.record import BuildRecord

Config = dict[str, Any]

_COMMIT = re.compile(r"[0-9a-f]{40}")


def recipe(old: BuildRecord, changed: Set[str]) -> Config:
    """It does all the work again, and leaves the first engine alone. `changed` keys are to come."""
    config: Config = copy.deepcopy(old.config) | {"force": "all", "output": None}
    stages = config["pipeline"]["stages"]
    if old.source and _COMMIT.fullmatch(old.source.revision) and "model.source" not in changed:
        config["model"]["revision"] = old.source.revision
    adapter = old.metrics("convert").get("adapter", {})
    if config["model"].get("adapter") and _COMMIT.fullmatch(adapter.get("revision", "")):
        config["model"]["adapter"] = f"{adapter['name']}@{adapter['revision']}"
    if old.origin.directory and old.origin.directory != Path.cwd():
        _anchor_paths(config, old.origin.directory)
    if not Path(config["store"] or ".").expanduser().is_dir():
        del config["store"]  # it was on another machine
    if old.software.get("code") != provenance.code_digest():
        _drop_built_in_stages(stages)
    config |= {key: _literal(value) for key, value in config.items() if key != "pipeline"}
    for group in changed & old.origin.choices.keys():
        _drop_option(config[group], group, old.origin.choices[group])
    return {"defaults": [{group: one} for group, one in old.origin.choices.items()], **config}


def overrides(old: BuildRecord) -> list[str]:
    """A recipe cannot take a whole stage away, as `~pipeline.stages.NAME` did."""
    return [
        word for word in old.origin.overrides if re.fullmatch(r"~pipeline\.stages\.[^.]+", word)
    ]


def _anchor_paths(config: Config, directory: Path) -> None:
    """Make relative paths mean what they meant in the first run's working folder."""

    def anchored(value: Any) -> Any:
        there = isinstance(value, str) and value and (directory / value).exists()
        return str(directory / value) if there else value

    for path in PATH_KEYS:
        section, _, key = path.rpartition(".")
        if key in (holder := config[section] if section else config):
            holder[key] = anchored(holder[key])
    for stage in filter(None, config["pipeline"]["stages"].values()):
        named, settings = stage.get("files", []), stage.get("settings")
        if isinstance(settings, dict):
            settings |= {key: anchored(value) for key, value in settings.items() if value in named}
        named[:] = map(anchored, named)


def _drop_built_in_stages(stages: Config) -> None:
    """Their settings and versions belong to the code, so this code's own apply."""
    for name, stage in list(stages.items()):
        if stage and stage["_target_"] == f"shardwright.stages.{name}.run":
            del stages[name]


def _drop_option(section: Config, group: str, option: str) -> None:
    """Take out what a group's option had set, to make way for another."""
    if option in recipes.groups().get(group, ()):
        for key in yaml.safe_load((recipes.CONF / group / f"{option}.yaml").read_bytes()):
            section.pop(key, None)


def _literal(value: Any) -> Any:
    """A resolved value that only looks like an interpolation must not be resolved again."""
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{(?!oc\.env:)", r"\1\1\\${", value)
    return value
