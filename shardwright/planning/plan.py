"""The verdict on a recipe, from the model's config alone."""

import math
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.checkpoints import source
from shardwright.engines.manifest import Blueprint, Target, settle_limits
from shardwright.exporting import limits as export_limits
from shardwright.models import tensors
from shardwright.models.config import Corrections, corrected, load_config, model_spec
from shardwright.models.layout import Parallel, rank_layouts
from shardwright.models.spec import ModelSpec
from shardwright.planning import costs, host, memory
from shardwright.planning.costs import Recipe
from shardwright.quantization.settings import Settings, choose_scheme
from shardwright.runtime.cache_config import CacheConfig
from shardwright.system import hardware, resources
from shardwright.system.errors import ShardwrightError
from shardwright.system.hardware import Gpu
from shardwright.system.resources import format_size
from shardwright.tokenization import datasets


@dataclass
class Plan:
    parameters: int
    host_budget_bytes: int
    stage_host_bytes: dict[str, int]
    stage_disk_bytes: dict[str, int]
    gpu: str | None
    gpu_bytes: dict[str, int]
    """Of the fullest rank."""
    gpu_budget_bytes: int | None
    gpu_fits: bool
    cache_tokens: int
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
    asked = recipe["memory"]["host"]
    return resources.available_memory() if asked is None else resources.parse_size(asked)


def plan(recipe: Recipe, stages: Collection[str], spec: ModelSpec) -> Plan:
    """The cost of running `stages` of a recipe on this machine, for the recipe's GPU."""
    blueprint, budget = _blueprint(recipe, spec), host_budget(recipe)
    device, gpu = (
        hardware.settle_device(recipe["device"]),
        hardware.target_gpu(recipe["gpu"], recipe["device"]),
    )
    if recipe["backend"]["name"] == "tensorrt":
        from shardwright.backends.tensorrt import library

        library.load(library.choose(gpu, recipe["device"], spec.dtype, blueprint.scheme))
    if (settings := Settings(**recipe["quantize"])).calibrates and "quantize" in stages:
        datasets.Dataset.locate(str(settings.calibration), "quantize.calibration")
    if "export" in stages and "build" not in stages:
        export_limits.check(spec, blueprint.scheme)
    free = _free_for_a_rank(recipe, gpu, blueprint.parallel)
    components, missing, pages = _fullest_rank(blueprint, free)

    def of_stages(sizes: dict[str, int]) -> dict[str, int]:
        return {name: size for name, size in sizes.items() if name in stages}

    result = Plan(
        tensors.parameter_count(spec),
        budget,
        of_stages(costs.host_bytes(recipe, blueprint, device, budget - host.PARENT)),
        of_stages(costs.disk_bytes(recipe, blueprint, device, budget - host.PARENT)),
        gpu.name if gpu else None,
        components,
        None if free is None else int(free * blueprint.gpu_fraction),
        not missing,
        CacheConfig.of(blueprint).tokens_held(pages),
    )
    if gpu and missing and "build" in stages:
        result.problems.append(
            f"A rank needs {format_size(missing)} more memory than {gpu.name} has for it."
        )
        result.alternatives = list(_alternatives(recipe, spec, gpu))
    if result.host_bytes > budget:
        stage = max(result.stage_host_bytes, key=result.stage_host_bytes.__getitem__)
        least = math.ceil(result.host_bytes / host.MB)
        way_out = ", or stop before it with until=build" if stage == "validate" else ""
        result.problems.append(
            f"{stage} needs more host memory than the budget of {format_size(budget)}. "
            f"Set memory.host={least}MB or more{way_out}."
        )
    return result


def check_disk(result: Plan, store: Path, already_written: int = 0) -> None:
    free = shutil.disk_usage(next(path for path in (store, *store.parents) if path.exists())).free
    if (needed := result.disk_bytes - already_written) > free:
        result.problems.append(
            f"The build needs {format_size(needed)} of disk, and {store} has {format_size(free)} "
            "free. Free some space, choose another `store`, or quantize."
        )


def spec_of(recipe: Recipe) -> ModelSpec:
    """From the source's config file. The shape that a recipe states saves fetching one."""
    model = recipe["model"]
    corrections = Corrections(
        model["dtype"], model["rope_theta"], model["rope_scaling"], model["vocab_size"]
    )
    config = model["config"]
    if model["source"] and (not config or source.is_folder(model["source"])):
        config = load_config(source.fetch_config(model["source"], model["revision"]))
    return model_spec(corrected(config, corrections), corrections)


def _blueprint(recipe: Recipe, spec: ModelSpec) -> Blueprint:
    scheme = choose_scheme(spec, Settings(**recipe["quantize"]))
    limits = settle_limits(spec, recipe["limits"])
    parallel, gpu = (
        Parallel(**recipe["parallel"]),
        hardware.target_gpu(recipe["gpu"], recipe["device"]),
    )
    target = Target(recipe["backend"]["name"], capability=gpu.capability if gpu else None)
    return memory.Proposal(spec, scheme, parallel, limits, recipe["memory"]["gpu_fraction"], target)


def _free_for_a_rank(recipe: Recipe, gpu: Gpu | None, parallel: Parallel) -> int | None:
    if gpu is None:
        return None
    if recipe["gpu"]["name"] != "local":
        return gpu.memory_bytes - memory.CUDA_CONTEXT
    return hardware.free_for_each(parallel.world) - memory.CUDA_CONTEXT


def _fullest_rank(blueprint: Blueprint, free: int | None) -> tuple[dict[str, int], int, int]:
    """Its memory by component, the bytes that it lacks, and the pages that every rank gets."""
    layouts, missing = rank_layouts(blueprint.spec, blueprint.parallel), 0
    cache = CacheConfig.of(blueprint)
    pages = cache.min_pages
    if free is not None:
        rooms = [memory.gpu_pages(blueprint, layout, free) for layout in layouts]
        pages, missing = min(room[0] for room in rooms), max(room[1] for room in rooms)
    ranks = (
        memory.fixed_bytes(blueprint, one) | {"kv_cache": pages * cache.page_bytes(one)}
        for one in layouts
    )
    return max(ranks, key=lambda components: sum(components.values())), missing, pages


def _alternatives(recipe: Recipe, spec: ModelSpec, gpu: Gpu) -> Iterator[str]:
    """For each setting that could make it fit, the smallest change that does."""
    tp, length = recipe["parallel"]["tp"], settle_limits(spec, recipe["limits"]).max_seq_len
    ladders: list[list[tuple[str, str, str, object]]] = [
        [("quantize", "quantize", "method", method) for method in ("int8", "int4")],
        [("parallel.tp", "parallel", "tp", tp << shift) for shift in range(1, 5)],
        [("limits.kv_dtype", "limits", "kv_dtype", "int8")],
        [
            ("limits.max_seq_len", "limits", "max_seq_len", length >> n)
            for n in range(1, 8)
            if length >> n >= 1024
        ],
        [("limits.max_batch_size", "limits", "max_batch_size", size) for size in (64, 8)],
    ]
    for ladder in ladders:
        for name, group, key, value in ladder:
            try:
                blueprint = _blueprint({**recipe, group: {**recipe[group], key: value}}, spec)
                free = _free_for_a_rank(recipe, gpu, blueprint.parallel)
                if not _fullest_rank(blueprint, free)[1]:
                    yield f"{name}={value}"
                    break
            except ShardwrightError:
                break
