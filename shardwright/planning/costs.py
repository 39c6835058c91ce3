"""What each stage of a recipe takes of this machine's memory and disk."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from shardwright.backends.registry import backend_of
from shardwright.checkpoints import source
from shardwright.engines.manifest import Blueprint
from shardwright.engines.recipe import Recipe
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.models.experts import ROUTER
from shardwright.models.families.tokenizers import VOCABULARY_FILES
from shardwright.models.layout import rank_layouts
from shardwright.models.parallel import Parallel
from shardwright.models.shards import rank_parts
from shardwright.models.spec import ModelSpec
from shardwright.planning import calibration, host, validation
from shardwright.quantization.settings import METHODS, Settings
from shardwright.runtime.load_options import MAX_LOGITS_TOKENS
from shardwright.tokenization.spec import TOKENIZER_FILE

_HEADER_ENTRY_BYTES = 96
_TOKEN_FILE_BYTES = 75  # of a tokenizer's files for each token, as for SmolLM2


def host_bytes(
    recipe: Recipe, blueprint: Blueprint, device: str, budget: int, tensors: int, quantized: bool
) -> dict[str, int]:
    """The source has so many `tensors`, and may be `quantized` already."""
    ranks, sizes = blueprint.parallel.ranks, (recipe.validate.window, recipe.validate.max_length)
    resident = validation.can_hold_probes(blueprint, device, budget, *sizes)
    base = source.base_of(recipe.model.source) if recipe.model.source else None
    merges = bool(base or recipe.model.adapter)
    if base:  # its files are the ones to download and convert
        recipe = structs.replace(recipe, model=structs.replace(recipe.model, source=base))
    needs = {
        "download": host.download(_is_from_hub(recipe), tensors),
        "convert": host.convert(blueprint.spec.vocab, _has_tokenizer(recipe), tensors, quantized),
        "quantize": _quantize_need(_settings(recipe), blueprint.spec, device, budget, quantized),
        "shard": host.streaming(
            blueprint.scheme, ranks, budget, merges=merges, dequantizes=quantized
        ),
        "export": host.streaming(blueprint.scheme, 1, budget, merges=merges, dequantizes=quantized),
        "build": host.build(ranks, backend_of(blueprint), recipe.target_gpu_is_here()),
        "validate": validation.validating(blueprint, device, resident, *sizes),
    }
    if validation.engine_fits(blueprint, device, budget):
        running = validation.running(blueprint, device, MAX_LOGITS_TOKENS)
        needs["benchmark"] = host.Need(min(running, budget))
    if most := recipe.launcher.create().most_at_once():
        needs = {
            key: replace(need, processes=min(need.processes, most)) for key, need in needs.items()
        }
    return {key: need.within(budget) for key, need in needs.items()}


def disk_bytes(recipe: Recipe, blueprint: Blueprint, device: str, budget: int) -> dict[str, int]:
    def ranks(parallel: Parallel) -> int:
        layouts = rank_layouts(blueprint.spec, parallel)
        parts = (part for one in layouts for part in rank_parts(one, blueprint.scheme).values())
        return sum(shard.nbytes + _HEADER_ENTRY_BYTES for part in parts for shard in part)

    checks = recipe.validate
    windows = checks.windows if checks.text else 1
    return {
        "convert": _tokenizer_disk(recipe, blueprint.spec.vocab),
        "quantize": _quantize_disk(_settings(recipe), blueprint, device, budget),
        "shard": ranks(blueprint.parallel),
        "export": ranks(Parallel()),
        "validate": validation.logits_disk_bytes(blueprint, checks.window, windows)
        + validation.trace_disk_bytes(blueprint, device, checks.max_length),
    }


def _settings(recipe: Recipe) -> Settings:
    return Settings(**recipe.quantize.as_dict())


def _is_from_hub(recipe: Recipe) -> bool:
    return not (recipe.model.source and source.is_folder(recipe.model.source))


def _has_tokenizer(recipe: Recipe) -> bool:
    return _is_from_hub(recipe) or any(
        Path(str(recipe.model.source), name).exists() for name in VOCABULARY_FILES
    )


def _tokenizer_disk(recipe: Recipe, vocab: int) -> int:
    """convert keeps one copy for engines and one for exports."""
    if (
        not _is_from_hub(recipe)
        and (path := Path(str(recipe.model.source), TOKENIZER_FILE)).exists()
    ):
        return 2 * path.stat().st_size
    return _TOKEN_FILE_BYTES * vocab if _has_tokenizer(recipe) else 0


def _quantize_need(
    settings: Settings, spec: ModelSpec, device: str, budget: int, dequantizes: bool
) -> host.Need:
    if settings.calibrates:
        return calibration.host_need(spec, settings, device, budget)
    return (
        host.IDLE if settings.method == "none" else host.scanning(budget, dequantizes=dequantizes)
    )


def _quantize_disk(settings: Settings, blueprint: Blueprint, device: str, budget: int) -> int:
    """The scales. Calibration also keeps the layers' values and vectors, and may spill."""
    if settings.method == "none":
        return 0
    spec, sizes = blueprint.spec, []
    item = ITEM_BYTES[spec.dtype]
    for tensor in spec.tensors():
        calibrated = settings.calibrates and tensor.layer is not None
        if format := blueprint.scheme.format_of(tensor):
            if format.element != METHODS[settings.method].element:  # it stays the source's
                continue
            row = format.num_groups(tensor.shape[1]) * ITEM_BYTES[format.scale_storage]
            sizes.append(tensor.shape[0] * (row + 4 if format.has_global_scale else row))
            if calibrated:
                sizes.append(tensor.size * format.bits // 8)
        elif calibrated and tensor.fused == ROUTER:
            sizes.append(tensor.size * ITEM_BYTES["float32"])
        elif calibrated and len(tensor.shape) == 1 and not tensor.experts:
            sizes.append(tensor.size * item)
    total = sum(sizes) + len(sizes) * _HEADER_ENTRY_BYTES
    if settings.calibrates and calibration.spills(spec, settings, device, budget):
        total += calibration.activation_bytes(spec, settings, device)
    return total
