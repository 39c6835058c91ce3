"""Autotuning: timing each linear layer's kernel configs on this GPU, and keeping the fastest."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from shardwright.kernels import linear_gpu, packing
from shardwright.kernels.linear_gpu import KernelConfig
from shardwright.kernels.operands import Linear

log = logging.getLogger(__name__)

_SECONDS = 35  # buckets that are not reached by then keep their default configs
_MIN_WEIGHT_BYTES = 1 << 21  # a smaller layer takes as long as its launch, whatever the config
_PAST_L2_BYTES = 160 << 20
_MARGIN = 0.985  # another config must beat the default by more than the noise


@dataclass(frozen=True, eq=False)
class _Trial:
    layer: Linear[Tensor]
    config: KernelConfig
    x: Tensor
    residual: Tensor | None

    def compiles(self) -> bool:
        try:
            linear_gpu.bind_config(self.layer, self.config)(self.x, self.residual)
        except OutOfResources:
            return False
        return True

    def seconds(self) -> float:
        bound = [linear_gpu.bind_config(copy, self.config) for copy in _copies_past_l2(self.layer)]
        return time_in_graph([partial(run, self.x, self.residual) for run in bound])


def tune(
    layers: Iterable[tuple[Linear[Tensor], bool]], dtype: torch.dtype, threads: int
) -> dict[str, KernelConfig]:
    """Each layer comes with whether it gets a residual. Threads compile, and then one times."""
    distinct = {linear_gpu.tuning_key(layer, 1): (layer, adds) for layer, adds in layers}
    large = [
        (packing.repack(layer), adds)
        for layer, adds in distinct.values()
        if layer.weight.nbytes >= _MIN_WEIGHT_BYTES
    ]
    deadline = time.monotonic() + _SECONDS
    device = torch.cuda.current_device()
    best = {}
    with ThreadPoolExecutor(threads, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        for tokens in linear_gpu.TOKEN_BUCKETS:
            by_key = {
                linear_gpu.tuning_key(layer, tokens): _trials(layer, adds, tokens, dtype)
                for layer, adds in large
                if tokens in linear_gpu.buckets(layer.gemm)
            }
            trials = [trial for trials in by_key.values() for trial in trials]
            ready = pool.map(lambda trial: time.monotonic() < deadline and trial.compiles(), trials)
            usable = set(compress(trials, ready))
            for key, trials in by_key.items():
                if timed := [trial for trial in trials if trial in usable]:
                    best[key] = _fastest(key, timed)
    return best


def _copies_past_l2(layer: Linear[Tensor]) -> list[Linear[Tensor]]:
    """So many that, run in turn like an engine's layers, none finds its weights in the L2 cache."""
    count = math.ceil(_PAST_L2_BYTES / layer.weight.nbytes)
    return [layer, *(replace(layer, weight=layer.weight.clone()) for _ in range(count - 1))]


def time_in_graph(calls: Sequence[Callable[[], object]]) -> float:
    """The mean seconds of a call, when a CUDA graph replays them one after another."""
    calls = [*calls] * math.ceil(8 / len(calls))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        calls[0]()  # cuBLAS allocates this stream's workspace
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
        return min(_replay(graph) for _ in range(5)) / len(calls)


def _trials(layer: Linear[Tensor], adds: bool, tokens: int, dtype: torch.dtype) -> list[_Trial]:
    gemm = layer.gemm
    x = torch.randn(tokens, gemm.columns, dtype=dtype, device=layer.weight.device)
    residual = x.new_zeros(tokens, gemm.outputs) if adds else None
    return [_Trial(layer, config, x, residual) for config in linear_gpu.configs(gemm, tokens)]


def _fastest(key: str, trials: list[_Trial]) -> KernelConfig:
    if len(trials) == 1:
        return trials[0].config
    times = {trial.config: trial.seconds() for trial in trials}
    report = (f"{kernel}{tiling} {s * 1e6:.1f} us" for (kernel, tiling), s in times.items())
    log.info("%s: %s", key, ", ".join(report))
    times[trials[0].config] *= _MARGIN
    return min(times, key=times.__getitem__)


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # the timed one is queued behind it, so its launch is not counted
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
