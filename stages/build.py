"""Compile each rank's kernels or plans, from the spec alone."""

from importlib import metadata
from typing import Any

from shardwright.engines import artifacts
from shardwright.engines.manifest import Manifest, Target, settle_limits
from shardwright.models.layout import Parallel
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.planning import host
from shardwright.system import hardware
from shardwright.system.files import write_json


def survey(inputs: artifacts.Inputs, memory: int, **settings: Any) -> Survey:
    manifest = _manifest(inputs, **settings)
    here, ranks = hardware.is_here(settings["gpu"], settings["device"]), manifest.parallel.ranks
    need = host.build(ranks, manifest.target.backend, here)
    compiler = [metadata.version(name) for name in ("shardwright", "triton")] if here else None
    return Survey([manifest.target, compiler], ranks, need.process_bytes, need.processes)


def run(context: Context, **settings: Any) -> dict[str, Any]:
    manifest = _manifest(context.inputs, **settings)
    write_json(context.output / artifacts.BUILT, manifest)
    metrics = {"plans": 0, "kernels": 0}
    if manifest.target.backend == "tensorrt":
        from shardwright.backends.tensorrt.build import build_plans

        store = context.inputs["convert"].path.parent.parent
        metrics["plans"] = build_plans(
            manifest, context.rank, context.output, store, context.progress
        )
    if hardware.is_here(settings["gpu"], settings["device"]):
        from shardwright.runtime.warmup import compile_kernels

        metrics["kernels"] = compile_kernels(
            manifest, context.rank, context.output, context.scratch, context.threads
        )
    return metrics


def _manifest(
    inputs: artifacts.Inputs,
    backend: str,
    device: Any,
    gpu: dict[str, Any],
    parallel: dict[str, int],
    limits: dict[str, Any],
    gpu_fraction: float,
) -> Manifest:
    model, scheme, card = (
        artifacts.model(inputs),
        artifacts.scheme(inputs),
        hardware.target_gpu(gpu, device),
    )
    target = Target("torch", device, capability=card.capability if card else None)
    if backend == "tensorrt":
        from shardwright.backends.tensorrt import library

        target = library.choose(card, device, model.spec.dtype, scheme)
    return Manifest(
        format=1,
        scheme=scheme,
        parallel=Parallel(**parallel),
        limits=settle_limits(model.spec, limits),
        gpu_fraction=gpu_fraction,
        target=target,
        **vars(model),
    )
