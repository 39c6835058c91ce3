"""Choosing, from the files of a folder or a Hub repository, the one set of weights to use."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from shardwright.checkpoints.names import bare_name
from shardwright.checkpoints.stored import unreadable
from shardwright.models.config import MODELOPT_CONFIG, load_config
from shardwright.models.families.keys import Config
from shardwright.models.families.registry import CONFIG, PARAMS, family_of
from shardwright.system import files
from shardwright.system.errors import ShardwrightError

Format = Literal["safetensors", "bin", "meta"]

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SINGLE: dict[Format, str] = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}

DESCRIPTIONS = (
    CONFIG,
    PARAMS,
    MODELOPT_CONFIG,
    ADAPTER_CONFIG,
    *(f"{name}.index.json" for name in _SINGLE.values()),
)
"""The small files that the choice reads."""


@dataclass(frozen=True)
class Selection:
    format: Format
    config: str
    weights: tuple[str, ...]
    notes: tuple[str, ...] = ()
    """What was passed over, as sentences for the user."""
    skipped: dict[str, int] = field(default_factory=dict)
    """The tensors of files that hold nothing for a text engine, counted by what they are."""


@dataclass(frozen=True)
class _Index:
    weight_map: dict[str, str]


def is_adapter(names: Collection[str]) -> bool:
    """Some trainers save the base's config.json beside an adapter, so the weights decide."""
    weights = r"(model|pytorch_model|consolidated)[^/]*\.(safetensors|bin|pth)"
    return ADAPTER_CONFIG in names and not any(re.fullmatch(weights, name) for name in names)


def config_name(names: Collection[str], source: str) -> str:
    if is_adapter(names):
        raise ShardwrightError(f"{source} is an adapter itself, so it cannot be an adapter's base.")
    if CONFIG in names or PARAMS in names:
        if adapter := next((n for n in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if n in names), None):
            raise ShardwrightError(
                f"{source} holds a LoRA adapter ({adapter}) beside a model, and building the model "
                "would drop it. Move the adapter's files to a folder of their own. Unless it is "
                "merged already, give that folder as model.adapter."
            )
        return CONFIG if CONFIG in names else PARAMS
    raise ShardwrightError(f"{source} is not a checkpoint: it has no {CONFIG} and no {PARAMS}.")


def select(names: Collection[str], folder: Path, source: str) -> Selection:
    """`names` lists what the source offers. Of those, DESCRIPTIONS must be in `folder`."""
    config_name(names, source)
    if CONFIG in names:
        for kind, single in _SINGLE.items():
            index = folder / f"{single}.index.json"
            listed, skipped = _listed(index) if index.name in names else ((), {})
            if weights := _weights(single, listed, names, folder):
                if index.name in names and listed != weights:
                    return Selection(kind, CONFIG, weights, (_stale_index(index, weights),))
                return Selection(kind, CONFIG, weights, skipped=skipped)
    parts = sorted(name for name in names if re.fullmatch(r"consolidated\.\d+\.pth", name))
    if PARAMS in names and parts:
        _require([f"consolidated.{number:02}.pth" for number in range(len(parts))], names, source)
        return Selection("meta", PARAMS, tuple(parts))
    raise ShardwrightError(
        f"{source} has no weights. Expected model*.safetensors or pytorch_model*.bin with "
        f"{CONFIG}, or consolidated.NN.pth with {PARAMS}."
    )


def check_is_json(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).lstrip().startswith((b"<", b"version https")):
            raise unreadable(path, "it is not JSON")


def skipped_tensors(names: Iterable[str], config: Config) -> dict[str, str]:
    """Of these bare names, those that a text engine does not need, with what each is part of."""
    family = family_of(config)
    prefixes = family.skipped_prefixes(family.text_config(config))
    return {
        name: what for name in names for prefix, what in prefixes.items() if name.startswith(prefix)
    }


def _weights(
    single: str, listed: tuple[str, ...], names: Collection[str], folder: Path
) -> tuple[str, ...]:
    if single in names:
        return (single,)
    index, sets = f"{single}.index.json", _numbered_sets(single, names)
    complete = [members for members in sets if set(members) <= set(names)]
    if listed and set(listed) <= set(names):
        return listed
    if len(complete) == 1:
        return complete[0]
    if set(listed) & set(names):
        _require(listed, names, str(folder))
    if listed and sets:
        raise ShardwrightError(
            f"{folder / index} is stale: it lists {listed[0]}, which is absent, and the files "
            "that are there do not form one complete set. Download the checkpoint again."
        )
    if complete:
        raise ShardwrightError(
            f"{folder} holds several sets of weights ({complete[0][0]}, {complete[1][0]}) and no "
            "index that says which is meant. Remove the older set."
        )
    _require(sets[0] if sets else (), names, str(folder))
    return ()


def _stale_index(index: Path, weights: tuple[str, ...]) -> str:
    return (
        f"{index.name} is stale: it lists other files than {weights[0]}"
        f"{'' if len(weights) == 1 else ' and its set'}, which was used in its place."
    )


def _numbered_sets(single: str, names: Collection[str]) -> list[tuple[str, ...]]:
    """For each shard layout that some file belongs to, all the names that it should have."""
    stem, suffix = single.split(".")
    matches = (re.fullmatch(rf"{stem}[-_](\d+)-of-(0*\d{{1,4}})\.{suffix}", name) for name in names)
    layouts = {(match[0][len(stem)], len(match[1]), match[2]) for match in matches if match}
    return [
        tuple(f"{stem}{mark}{n:0{width}}-of-{total}.{suffix}" for n in range(1, int(total) + 1))
        for mark, width, total in sorted(layouts)
    ]


def _listed(index: Path) -> tuple[tuple[str, ...], dict[str, int]]:
    """The files of an index that a text engine needs, and `Selection.skipped` for the others."""
    check_is_json(index)
    weight_map = files.read_json(index, _Index).weight_map
    for file in set(weight_map.values()):
        if Path(file).name != file:
            raise ShardwrightError(f"{index} points outside its folder ({file}), so it is refused.")
    check_is_json(index.with_name(CONFIG))
    tensors = [(bare_name(name), file) for name, file in weight_map.items()]
    skipped = skipped_tensors(dict(tensors), load_config(index.with_name(CONFIG)))
    needed = {file for name, file in tensors if name not in skipped}
    unread = Counter(skipped[name] for name, file in tensors if file not in needed)
    return tuple(sorted(needed)), dict(unread)


def _require(wanted: Collection[str], names: Collection[str], source: str) -> None:
    if missing := [name for name in wanted if name not in names]:
        raise ShardwrightError(f"{source} lacks the shard {missing[0]}. Download it and try again.")
