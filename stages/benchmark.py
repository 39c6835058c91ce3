"""Measure the engine's latency, throughput and memory."""

from importlib import metadata
from itertools import product
from typing import Any

from shardwright.backends.registry import backend_of
from shardwright.engines import artifacts
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.planning.validation import engine_fits
from shardwright.runtime.cache_config import CacheConfig
from shardwright.system import hardware
from shardwright.system.seeds import SEEDS

_DEFAULTS = {
    "cpu": {"batch_sizes": [1, 4], "lengths": [[32, 32]]},
    "cuda": {"batch_sizes": [1, 16, 256], "lengths": [[128, 128]]},
}


def survey(inputs: artifacts.Inputs, memory: int, device: str, sweep: dict[str, Any]) -> Survey:
    manifest, place = artifacts.built(inputs), hardware.settle_device(device)
    if caveat := backend_of(manifest).caveat(manifest.target, place):
        return Survey(skip=f"what was built cannot run here. {caveat}")
    if not engine_fits(manifest, place, memory):
        return Survey(
            skip="the whole engine does not fit in this machine's memory, or in memory.host"
        )
    return Survey(identity=[hardware.machine(device), metadata.version("shardwright")], alone=True)


def run(context: Context, device: str, sweep: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

    from shardwright.runtime.benchmark import Case, measure, warm_up
    from shardwright.runtime.engine import Engine

    contents, device = artifacts.engine(context.inputs), hardware.settle_device(device)
    sweep = {key: sweep[key] or default for key, default in _DEFAULTS[device].items()}
    longest, cases = contents.manifest.limits.max_seq_len, []
    for (inputs, outputs), batch in product(sweep["lengths"], sweep["batch_sizes"]):
        shrink = min(1, longest / (inputs + outputs))
        cases.append(Case(batch, max(1, int(inputs * shrink)), max(1, int(outputs * shrink))))
    advance = context.progress(len(cases))
    random = np.random.default_rng(SEEDS["benchmark"])
    results = []
    with Engine.load(contents.write(context.scratch / "engine"), device=device) as engine:
        for case in cases:
            warm_up(engine, case, random)
            results.append(measure(engine, case, random))
            advance(1)
        worker_info = engine.worker_info
    return {
        **results[0],
        "device": worker_info.device,
        "gpu_bytes": worker_info.memory_bytes,
        "cache_tokens": CacheConfig.of(contents.manifest).tokens_held(worker_info.pages),
        "cases": results,
    }
