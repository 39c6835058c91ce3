"""From the words of a command line, and perhaps a recipe file, to what Hydra composes."""

# A setting is text, and may be no valid Path: os.path takes it as it is.
# ruff: noqa: PTH110, PTH111

import copy
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from msgspec.structs import replace
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from shardwright import conf
from shardwright.cli import VERBS, recipe_file, secrets
from shardwright.engines.recipe import PATH_KEYS, Recipe, StageSection
from shardwright.system import credentials, schema
from shardwright.system.errors import ShardwrightError, suggestion

CONF = Path(conf.__file__).parent
CONFIG_NAME = "_recipe_"

_GROUPS = ("quantize", "backend", "gpu", "launcher", "pipeline")
_RUN_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
_TEXT_KEYS = (*PATH_KEYS, *_RUN_FOLDER_KEYS, "model.revision")
_OPEN_KEYS = ("model.rope_scaling", "model.overrides", "model.config", "pipeline.stages.")
"""These hold keys that the base config cannot list."""


@dataclass(frozen=True)
class Invocation:
    overrides: list[str]
    search: tuple[Path, ...]
    """Where the modules of a user's stages may be."""
    inputs: tuple[Path, ...]
    """The recipe's file, and each input path that was typed, for whichever job of a sweep."""


def sections() -> dict[str, list[str]]:
    """Each top-level key, with the keys that it holds."""
    return {name: list(schema.fields(kind)) for name, kind in schema.fields(Recipe).items()}


def groups() -> dict[str, list[str]]:
    return {group: sorted(path.stem for path in (CONF / group).glob("*.yaml")) for group in _GROUPS}


def ready() -> list[str]:
    return sorted(path.name for path in (CONF / "recipes").glob("*.yaml"))


def prepare(words: list[str], sweeping: bool) -> Invocation:
    """Check the words, and register the recipe with Hydra as CONFIG_NAME."""
    paths = [
        word
        for word in words
        if "=" not in word or (Path(word).is_file() and word.endswith((".yaml", ".yml")))
    ]
    paths = [word for word in paths if not word.startswith("~")]
    if len(paths) > 1:
        raise ShardwrightError(
            f"'{paths[0]}' and '{paths[1]}' are not both of use: give one recipe file at most, and "
            "write settings as KEY=VALUE with no spaces."
        )
    path = _find_recipe(paths[0]) if paths else None
    overrides = [_override(word, sweeping) for word in words if word not in paths]
    with hydra_errors():
        recipe = recipe_file.read(path) if path else {}
        typed = _typed_values(overrides)
        secrets.refuse_written_out([recipe, *typed])
        _expand_run_folders(recipe)
        ConfigStore.instance().store(CONFIG_NAME, _with_defaults(recipe))
    recipe_files = [path.resolve()] if path else []
    return Invocation(
        overrides,
        search=(*(file.parent for file in recipe_files), Path.cwd()),
        inputs=(*recipe_files, *_input_paths(typed)),
    )


def load(words: list[str]) -> Recipe:
    """The recipe that some words stand for, outside a run."""
    invocation = prepare(words, sweeping=False)
    with hydra_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return from_config(hydra.compose(CONFIG_NAME, invocation.overrides))


def from_config(config: DictConfig) -> Recipe:
    """Resolve what Hydra has composed, and check it."""
    config = copy.deepcopy(config)
    with hydra_errors():
        _expand_home(config, PATH_KEYS)  # first, as the stages' settings refer to these
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    recipe = schema.convert(values, Recipe)
    stages = recipe.pipeline.stages
    for name, stage in stages.items():
        if stage:
            paths = [file and os.path.expanduser(file) for file in stage.files]
            version = None if _inherits_version(name, stage) else stage.version
            stages[name] = replace(stage, files=paths, version=version)
    return recipe


def escape(text: str) -> str:
    """Text that OmegaConf will not take for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        if str(error).startswith("Ambiguous value"):
            raise ShardwrightError(
                "Several values for one key make a sweep: add -m (--multirun)."
            ) from None
        lines = [line.strip() for line in f"{error}\n{error.__cause__ or ''}".splitlines()]
        cause = " ".join([line for line in lines if line][:2])
        literal = isinstance(error, InterpolationResolutionError | GrammarParseError)
        hint = " For a literal ${, write \\${." if literal else ""
        raise ShardwrightError(f"The config cannot be composed: {cause}{hint}") from None


def _inherits_version(name: str, stage: StageSection) -> bool:
    """A user's function in place of a built-in stage must be keyed by its code, not our version."""
    if stage.version is None or stage.target.startswith("shardwright."):
        return False
    pipelines = (yaml.safe_load(path.read_bytes()) for path in (CONF / "pipeline").glob("*.yaml"))
    shipped = (pipeline["stages"].get(name) or {} for pipeline in pipelines)
    return stage.version in [definition.get("version") for definition in shipped]


def _expand_home(config: DictConfig, keys: Iterable[str]) -> None:
    """A shell leaves the ~ of `model.source=~/m` alone, and so does YAML."""
    for key in keys:
        value = OmegaConf.select(config, key)
        if isinstance(value, str) and value.startswith("~"):
            OmegaConf.update(config, key, escape(os.path.expanduser(value)))


def _expand_run_folders(recipe: dict[str, Any]) -> None:
    """Hydra makes these folders itself, before `from_config` is called."""
    sections = recipe.get("hydra")
    for section in sections.values() if isinstance(sections, dict) else ():
        if isinstance(section, dict) and isinstance(section.get("dir"), str):
            section["dir"] = os.path.expanduser(section["dir"])


def _typed_values(overrides: list[str]) -> list[dict[str, Any]]:
    """A {key: value} for each override, and for each choice of a sweep."""
    parser = OverridesParser.create()
    values = []
    for override in parser.parse_overrides(overrides):
        choices = [override]
        if override.is_choice_sweep():
            choices = parser.parse_overrides(
                [f"_={one}" for one in override.sweep_string_iterator()]
            )
        values += [{override.key_or_group: choice.value()} for choice in choices]
    return values


def _input_paths(typed: list[dict[str, Any]]) -> Iterator[Path]:
    for key, _, text in credentials.leaves(typed):
        if key in PATH_KEYS and key != "output" and os.path.exists(text):
            yield Path(text)


def _find_recipe(word: str) -> Path:
    for path in (Path(word), CONF / "recipes" / word, CONF / "recipes" / f"{word}.yaml"):
        if path.is_file():
            return path
    if word.endswith((".yaml", ".yml")) or "/" in word:
        hint = (
            "" if word.endswith((".yaml", ".yml")) else f" For a model, write model.source={word}."
        )
        raise ShardwrightError(f"There is no recipe file {word}.{hint}")
    raise ShardwrightError(f"'{word}' is no verb, recipe or KEY=VALUE. {_advice_for(word)}")


def _advice_for(word: str) -> str:
    if settings := [f"{group}={word}" for group, options in groups().items() if word in options]:
        return f"Did you mean '{settings[0]}'?"
    if word in ("run", "build"):
        return "A build takes no verb: shardwright model.source=<a Hub id or a folder>."
    return suggestion(word, [*VERBS, *ready()])


def _with_defaults(recipe: dict[str, Any]) -> dict[str, Any]:
    """The base config goes first. A group is chosen as `quantize: int8`, or in `defaults`."""
    chosen = {group: recipe.pop(group) for group in _GROUPS if isinstance(recipe.get(group), str)}
    entries = recipe.pop("defaults", None) or []
    hydra_choices = []
    for entry in entries if isinstance(entries, list) else [entries]:
        for key, option in entry.items() if isinstance(entry, dict) else ():
            group = str(key).removeprefix("override ").strip("/ ")
            if group.startswith("hydra/"):
                hydra_choices.append({f"override {group}": option})
            elif group in _GROUPS:
                chosen.setdefault(group, option)
            else:
                raise ShardwrightError(
                    f"defaults names no group '{group}'. {suggestion(group, _GROUPS)}"
                )
        if not isinstance(entry, dict) and str(entry).strip("/") not in ("_self_", "config"):
            raise ShardwrightError(
                f"defaults takes entries such as `- quantize: int8`, not '{entry}'."
            )
    for group, option in chosen.items():
        _check_option(group, str(option))
    for key, value in recipe.items():
        if key != "hydra":
            schema.check_key(str(key), Recipe)
            if "." in key:
                raise ShardwrightError(f"In a recipe, '{key}' is written as nested keys.")
            if (names := ", ".join(sections()[key])) and not isinstance(value, dict):
                raise ShardwrightError(f"In a recipe, '{key}' holds further keys: {names}.")
    overrides = [{f"override {group}": option} for group, option in chosen.items()]
    return {"defaults": ["config", "_self_", *overrides, *hydra_choices], **recipe}


def _override(word: str, sweeping: bool) -> str:
    marked, _, value = word.partition("=")
    key = marked.lstrip("+~")
    if not key.startswith("hydra"):
        schema.check_key(key, Recipe)
    if key in _GROUPS and re.fullmatch(r"[\w,.-]+", value):
        for option in value.split(","):
            _check_option(key, option)
    if key in _TEXT_KEYS and value and value != "null" and value[0] not in "'\"":
        # A path is taken as typed, whatever Hydra's grammar would make of it.
        choices = value.split(",") if sweeping else [value]
        return f"{marked}={','.join(_quoted(os.path.expanduser(one)) for one in choices)}"
    if marked == key and key.startswith(_OPEN_KEYS):
        return f"++{word}"
    return word


def _quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda end: end[1] * 2 + (end[2] and "\\'"), text) + "'"


def _check_option(group: str, option: str) -> None:
    if option not in (options := groups()[group]):
        raise ShardwrightError(f"{group} has no option '{option}'. {suggestion(option, options)}")
