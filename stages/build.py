"""Compile each rank's kernels or plans, from the spec alone."""

from importlib import metadata
from typing import Any

from shardwright.backends.registry import BACKENDS, backend_of
from shardwright.engines import artifacts
from shardwright.engines.manifest import Device, Manifest, settle_limits
from shardwright.models.parallel import Parallel
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.planning import host
from shardwright.system import hardware
from shardwright.system.files import write_json


def survey(inputs: artifacts.Inputs, memory: int, **settings: Any) -> Survey:
    manifest = _manifest(inputs, **settings)
    here, ranks = hardware.is_here(settings["gpu"], settings["device"]), manifest.parallel.ranks
    need = host.build(ranks, backend_of(manifest), here)
    compiler = [metadata.version(name) for name in ("shardwright", "triton")] if here else None
    return Survey([manifest.target, compiler], ranks, need.process_bytes, need.processes)


def run(context: Context, **settings: Any) -> dict[str, Any]:
    manifest = _manifest(context.inputs, **settings)
    write_json(context.output / artifacts.BUILT, manifest)
    store = context.inputs["convert"].path.parent.parent
    backend, kernels = backend_of(manifest), 0
    plans = backend.compile(manifest, context.rank, context.output, store, context.progress)
    if hardware.is_here(settings["gpu"], settings["device"]):
        from shardwright.runtime.warmup import compile_kernels

        kernels = compile_kernels(
            manifest, context.rank, context.output, context.scratch, context.threads
        )
    return {"plans": plans, "kernels": kernels, "notes": backend.notes(manifest)}


def _manifest(
    inputs: artifacts.Inputs,
    backend: str,
    device: Device,
    gpu: dict[str, Any],
    parallel: dict[str, int],
    limits: dict[str, Any],
    gpu_fraction: float,
) -> Manifest:
    model, scheme = artifacts.model(inputs), artifacts.scheme(inputs)
    card = hardware.target_gpu(gpu, device)
    return Manifest(
        format=2,
        source=model.source,
        revision=model.revision,
        adapter=model.adapter,
        spec=model.spec,
        scheme=scheme,
        tokenizer=model.tokenizer,
        parallel=Parallel(**parallel),
        limits=settle_limits(model.spec, limits),
        gpu_fraction=gpu_fraction,
        target=BACKENDS[backend].target(card, device, model.spec.dtype, scheme),
    )
