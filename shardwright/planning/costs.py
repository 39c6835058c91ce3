"""What each stage of a recipe takes of this machine's memory and disk."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.utils import instantiate

from shardwright.checkpoints import source
from shardwright.engines.manifest import Blueprint
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.models import tensors
from shardwright.models.layout import Parallel, rank_layouts
from shardwright.models.shards import rank_parts
from shardwright.models.spec import ModelSpec
from shardwright.planning import calibration, host
from shardwright.quantization.settings import Settings
from shardwright.system import hardware

Recipe = Mapping[str, Any]

_HEADER_ENTRY_BYTES = 96
_TOKEN_FILE_BYTES = 43  # of a tokenizer's files for each token, as in SmolLM2's


def host_bytes(recipe: Recipe, blueprint: Blueprint, device: str, budget: int) -> dict[str, int]:
    ranks, fits = blueprint.parallel.ranks, host.engine_fits(blueprint, device, budget)
    needs = {
        "download": host.download(_is_from_hub(recipe)),
        "convert": host.convert(blueprint.spec.vocab, _has_tokenizer(recipe)),
        "quantize": _quantize_need(Settings(**recipe["quantize"]), blueprint.spec, device, budget),
        "shard": host.streaming(blueprint.scheme, ranks, budget),
        "export": host.streaming(blueprint.scheme, 1, budget),
        "build": host.build(
            ranks, recipe["backend"]["name"], hardware.is_here(recipe["gpu"], recipe["device"])
        ),
        "validate": host.validate(blueprint, device, resident=fits),
    }
    if fits:
        needs["benchmark"] = host.Need(
            min(host.running(blueprint, device, host.SCORED_TOKENS), budget)
        )
    if most := instantiate(recipe["launcher"]).most_at_once():
        needs = {
            key: replace(need, processes=min(need.processes, most)) for key, need in needs.items()
        }
    return {key: need.within(budget) for key, need in needs.items()}


def _is_from_hub(recipe: Recipe) -> bool:
    name = recipe["model"]["source"]
    return not (name and source.is_folder(name))


def _has_tokenizer(recipe: Recipe) -> bool:
    return _is_from_hub(recipe) or any(Path(recipe["model"]["source"]).glob("*token*"))


def _quantize_need(settings: Settings, spec: ModelSpec, device: str, budget: int) -> host.Need:
    if settings.calibrates:
        return calibration.host_need(spec, settings, device, budget)
    return host.IDLE if settings.method == "none" else host.scanning(budget)


def _quantize_disk(settings: Settings, blueprint: Blueprint, device: str, budget: int) -> int:
    spec, scheme, size = blueprint.spec, blueprint.scheme, 0
    for tensor in tensors.model_tensors(spec) if settings.method != "none" else ():
        shape, item = tensor.shape(spec), ITEM_BYTES[spec.dtype]
        if scheme.applies_to(tensor):
            size += shape[0] * scheme.groups(shape[1]) * item + _HEADER_ENTRY_BYTES
        if settings.calibrates and tensor.layer is not None and len(shape) == 1:
            size += shape[0] * item + _HEADER_ENTRY_BYTES
        elif settings.calibrates and tensor.layer is not None and scheme.applies_to(tensor):
            size += math.prod(shape) // scheme.values_per_byte + _HEADER_ENTRY_BYTES
    if settings.calibrates and calibration.spills(spec, settings, device, budget):
        size += calibration.activation_bytes(spec, settings, device)
    return size


def disk_bytes(recipe: Recipe, blueprint: Blueprint, device: str, budget: int) -> dict[str, int]:
    def ranks(parallel: Parallel) -> int:
        layouts = rank_layouts(blueprint.spec, parallel)
        parts = (part for one in layouts for part in rank_parts(one, blueprint.scheme).values())
        return sum(shard.nbytes + _HEADER_ENTRY_BYTES for part in parts for shard in part)

    return {
        "convert": _has_tokenizer(recipe) * _TOKEN_FILE_BYTES * blueprint.spec.vocab,
        "quantize": _quantize_disk(Settings(**recipe["quantize"]), blueprint, device, budget),
        "shard": ranks(blueprint.parallel),
        "export": ranks(Parallel()),
    }
