"""Timing an engine through its public interface, on distinct random prompts."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.models.blocks import rank_experts
from shardwright.models.layout import rank_layouts
from shardwright.models.shards import weight_bytes
from shardwright.models.tensors import EMBEDDING
from shardwright.runtime.engine import Engine
from shardwright.runtime.request import Request
from shardwright.system import hardware


@dataclass(frozen=True)
class Case:
    batch_size: int
    input_tokens: int
    output_tokens: int


def measure(
    engine: Engine, case: Case, random: np.random.Generator, **settings: Any
) -> dict[str, float]:
    """Submit a whole batch at once. `tokens_per_second` counts the output, over all of the time."""
    prompts = random.integers(
        engine.manifest.spec.vocab, size=(case.batch_size, case.input_tokens)
    ).tolist()
    settings = {"max_tokens": case.output_tokens, "temperature": 0, "ignore_eos": True} | settings
    started = time.perf_counter()
    arrivals: dict[object, list[float]] = {
        engine.submit(Request(p, **settings)): [] for p in prompts
    }
    left = len(prompts)
    while left:
        grown, now = engine.step(), time.perf_counter() - started
        for answer in grown:
            arrivals[answer].append(now)
            left -= answer.completion.finish_reason is not None
    seconds = time.perf_counter() - started
    gaps = 1000 * np.concatenate([np.diff(times) for times in arrivals.values()])
    result = {
        **vars(case),
        "tokens_per_second": sum(map(len, arrivals.values())) / seconds,
        "first_token_ms": 1000 * float(np.median([times[0] for times in arrivals.values()])),
    }
    if len(gaps):
        result |= {f"token_ms_p{rank}": float(np.percentile(gaps, rank)) for rank in (50, 90, 99)}
        # How many experts a batch reads is not known on the host.
        has_experts = any(layer.experts for layer in engine.manifest.spec.layers)
        if engine.worker_info.device != "cpu" and (case.batch_size == 1 or not has_experts):
            read = _bytes_a_step(engine) / (result["token_ms_p50"] / 1000)
            result["bandwidth_share"] = read / hardware.local_gpus()[0].bandwidth
    return result


def warm_up(engine: Engine, case: Case, random: np.random.Generator) -> None:
    measure(engine, Case(case.batch_size, case.input_tokens, min(case.output_tokens, 3)), random)


def _bytes_a_step(engine: Engine) -> float:
    """The weights that the last rank reads for one token. The KV cache is not counted."""
    manifest = engine.manifest
    layout = rank_layouts(manifest.spec, manifest.parallel)[-1]
    parts = weight_bytes(layout, manifest.scheme)
    read: float = sum(
        size for part, size in parts.items() if part != EMBEDDING or manifest.spec.tied
    )
    for op in rank_experts(layout, manifest.scheme):
        tensors = (part for one in op.stacks for part in (one.weight, one.scale, one.zero) if part)
        read -= (1 - op.routing.top_k / op.count) * sum(tensor.nbytes for tensor in tensors)
    return read
