"""The verdict on a recipe, from the model's config alone."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from shardwright.backends.registry import BACKENDS, backend_of
from shardwright.checkpoints import source
from shardwright.checkpoints.adapter_config import read_lora_config
from shardwright.checkpoints.quantized_scheme import described_scheme
from shardwright.engines.manifest import Blueprint, settle_limits
from shardwright.engines.recipe import Recipe
from shardwright.kernels import registry as kernels
from shardwright.models.config import Corrections, load_config, read_model
from shardwright.models.layout import RankLayout
from shardwright.models.parallel import Parallel
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.planning import costs, host, memory
from shardwright.quantization.settings import Settings, choose_scheme
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.load_options import MAX_LOGITS_TOKENS
from shardwright.system import hardware, resources
from shardwright.system.errors import ShardwrightError
from shardwright.system.resources import format_size


@dataclass(frozen=True)
class SourceModel:
    """What planning knows of a checkpoint."""

    spec: ModelSpec
    scheme: Scheme | None
    """If it is already quantized."""
    notes: tuple[str, ...] = ()

    @property
    def stored_tensors(self) -> int:
        """At most: each expert may be stored alone, and a quantized matrix as up to four."""
        count = 0
        for tensor in self.spec.tensors():
            format = self.scheme and self.scheme.format_of(tensor)
            is_block_fp8 = format and format.element == "fp8" and format.group_size
            count += (tensor.experts or 1) * (2 if is_block_fp8 else 4 if format else 1)
        return count


@dataclass
class Plan:
    parameters: int
    active_parameters: int
    """Those that one token goes through."""
    host_budget_bytes: int
    stage_host_bytes: dict[str, int]
    stage_disk_bytes: dict[str, int]
    gpu: str | None
    gpu_bytes: dict[str, int]
    """Of the fullest rank."""
    gpu_budget_bytes: int | None
    gpu_fits: bool
    cache_tokens: int
    state_slots: int
    """The requests whose recurrent states a replica holds. 0 for a model with none."""
    notes: tuple[str, ...] = ()
    """What was inferred about the model."""
    problems: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)

    @property
    def host_bytes(self) -> int:
        return host.PARENT + max(self.stage_host_bytes.values(), default=0)

    @property
    def disk_bytes(self) -> int:
        return sum(self.stage_disk_bytes.values())

    def refusal(self) -> str:
        nearest = (
            f" These fit the GPU: {'; '.join(self.alternatives)}." if self.alternatives else ""
        )
        return " ".join(self.problems) + nearest


def host_budget(recipe: Recipe) -> int:
    asked = recipe.memory.host
    return resources.available_memory() if asked is None else resources.parse_size(asked)


def source_model(recipe: Recipe) -> SourceModel:
    """From the source's config file. The `model.config` of a recipe saves fetching one."""
    model = recipe.model
    config, adapter = model.config or {}, None
    if model.source and (not config or source.is_folder(model.source)):
        path, adapter = source.fetch_configs(model.source, model.revision)
        config = load_config(path)
    if model.adapter:
        if adapter:
            raise source.two_adapters()
        adapter = source.fetch_adapter_config(model.adapter)
    adapted = read_lora_config(adapter).targets if adapter else []
    corrections = Corrections(
        model.dtype, model.rope_theta, model.rope_scaling, model.vocab_size, model.overrides
    )
    found = read_model(config, corrections)
    return SourceModel(found.spec, described_scheme(found, adapted), found.notes)


def blueprint_of(recipe: Recipe, model: SourceModel) -> Blueprint:
    scheme = choose_scheme(model.spec, Settings(**recipe.quantize.as_dict()), model.scheme)
    backend = BACKENDS[recipe.backend.name]
    return Blueprint(
        spec=model.spec,
        scheme=scheme,
        parallel=Parallel(**recipe.parallel.as_dict()),
        limits=settle_limits(model.spec, recipe.limits.as_dict()),
        gpu_fraction=recipe.memory.gpu_fraction,
        target=backend.target(recipe.target_gpu(), recipe.device, model.spec.dtype, scheme),
    )


def plan(recipe: Recipe, stages: Collection[str], model: SourceModel) -> Plan:
    """The cost of running `stages` of a recipe on this machine, for the recipe's GPU."""
    blueprint, budget = blueprint_of(recipe, model), host_budget(recipe)
    _check_runs(blueprint)
    device, gpu = hardware.settle_device(recipe.device), recipe.target_gpu()
    cache, free = CacheConfig.of(blueprint), _free_for_a_rank(recipe)
    pages, missing = (cache.min_pages, 0) if free is None else memory.gpu_pages(blueprint, free)
    ranks = (
        memory.fixed_bytes(blueprint, layout) | _cache_bytes(cache, layout, pages)
        for layout in blueprint.layouts
    )

    def of_stages(sizes: dict[str, int]) -> dict[str, int]:
        return {name: size for name, size in sizes.items() if name in stages}

    disk = of_stages(costs.disk_bytes(recipe, blueprint, device, budget - host.PARENT))
    if "download" in stages and recipe.model.source and not recipe.model.config:
        download = source.bytes_to_download(recipe.model.source, recipe.model.revision)
        disk = {"download": download} | disk
    result = Plan(
        parameters=model.spec.parameter_count,
        active_parameters=model.spec.active_parameter_count,
        host_budget_bytes=budget,
        stage_host_bytes=of_stages(
            costs.host_bytes(
                recipe,
                blueprint,
                device,
                budget - host.PARENT,
                model.stored_tensors,
                bool(model.scheme),
            )
        ),
        stage_disk_bytes=disk,
        gpu=gpu.name if gpu else None,
        gpu_bytes=max(ranks, key=lambda components: sum(components.values())),
        gpu_budget_bytes=None if free is None else int(free * blueprint.gpu_fraction),
        gpu_fits=not missing,
        cache_tokens=cache.tokens_held(pages),
        state_slots=max(cache.state_slots(pages) - 1, 0),  # one is for padding
        notes=(*model.notes, *backend_of(blueprint).notes(blueprint)),
    )
    if gpu and missing and "build" in stages:
        result.problems.append(
            f"A rank needs {format_size(missing)} more memory than {gpu.name} has for it."
        )
        result.alternatives = list(_alternatives(recipe, model))
    if result.host_bytes > budget:
        result.problems.append(_host_problem(result, recipe))
    return result


def _cache_bytes(cache: CacheConfig, layout: RankLayout, pages: int) -> dict[str, int]:
    sizes = {"kv_cache": pages * cache.page_bytes(layout)}
    if states := cache.state_bytes(layout, pages):
        sizes["recurrent_state"] = states
    return sizes


def _check_runs(blueprint: Blueprint) -> None:
    backend_of(blueprint).check(blueprint)
    kernels.check_kv_dtype(blueprint.limits.kv_dtype, blueprint.target.capability)


def _host_problem(result: Plan, recipe: Recipe) -> str:
    stage = max(result.stage_host_bytes, key=result.stage_host_bytes.__getitem__)
    remedies = f"Set memory.host={math.ceil(result.host_bytes / host.MB)}MB or more"
    if stage == "validate":
        if recipe.validate.window > MAX_LOGITS_TOKENS:
            remedies += ", lower validate.window"
        remedies += ", lower validate.max_length, or stop before it with until=build"
    budget = format_size(result.host_budget_bytes)
    return f"{stage} needs more host memory than the budget of {budget}. {remedies}."


def _free_for_a_rank(recipe: Recipe) -> int | None:
    if (gpu := recipe.target_gpu()) is None:
        return None
    if recipe.gpu.name != "local":
        return gpu.memory_bytes - memory.CUDA_CONTEXT
    return hardware.free_for_each(Parallel(**recipe.parallel.as_dict()).world) - memory.CUDA_CONTEXT


def _alternatives(recipe: Recipe, model: SourceModel) -> Iterator[str]:
    """For each setting that could make it fit, the smallest change that does."""
    length = settle_limits(model.spec, recipe.limits.as_dict()).max_seq_len
    ladders: dict[tuple[str, str], list[object]] = {
        ("quantize", "method"): ["int8", "int4"],
        ("parallel", "tp"): [recipe.parallel.tp << shift for shift in range(1, 5)],
        ("limits", "kv_dtype"): ["int8"],
        ("limits", "max_seq_len"): [length >> n for n in range(1, 8) if length >> n >= 1024],
        ("limits", "max_batch_size"): [64, 8],
    }
    for (group, key), values in ladders.items():
        for value in values:
            changed = replace(recipe, **{group: replace(getattr(recipe, group), **{key: value})})
            if _fits_the_gpu(changed, model):
                yield f"{group}={value}" if key == "method" else f"{group}.{key}={value}"
                break


def _fits_the_gpu(recipe: Recipe, model: SourceModel) -> bool:
    try:
        _, missing = memory.gpu_pages(blueprint_of(recipe, model), _free_for_a_rank(recipe) or 0)
    except ShardwrightError:
        return False
    return not missing
