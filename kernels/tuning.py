"""Timing the ways to run each linear layer on this GPU, and keeping the fastest."""

import logging
import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from shardwright.kernels import linear_gpu, packing
from shardwright.kernels.linear_gpu import Way
from shardwright.kernels.operands import Linear

log = logging.getLogger(__name__)

_SECONDS = 35  # sizes that are not reached by then keep their usual ways
_SMALLEST = 1 << 21  # weights. A smaller layer takes as long as its launch, whichever way
_PAST_THE_CACHE = 160 << 20  # bytes of weights that take turns, as an engine's layers do
_MARGIN = 0.985  # another way must beat the usual one by more than the noise


@dataclass(frozen=True, eq=False)
class _Trial:
    layer: Linear[Tensor]
    way: Way
    x: Tensor
    residual: Tensor | None

    def compiles(self) -> bool:
        try:
            linear_gpu.runner(self.layer, self.way)(self.x, self.residual)
        except OutOfResources:
            return False
        return True

    def seconds(self) -> float:
        weight = self.layer.weight
        copies = [weight.clone() for _ in range(math.ceil(_PAST_THE_CACHE / weight.nbytes) - 1)]
        layers = [replace(self.layer, weight=copy) for copy in (weight, *copies)]
        runners = [linear_gpu.runner(layer, self.way) for layer in layers]
        graph, runners = torch.cuda.CUDAGraph(), runners * math.ceil(8 / len(runners))
        runners[0](self.x, self.residual)  # the libraries set up for this stream
        graph.capture_begin()
        for run in runners:
            run(self.x, self.residual)
        graph.capture_end()
        return min(_replay(graph) for _ in range(5)) / len(runners)


def tune(
    layers: Iterable[tuple[Linear[Tensor], bool]], dtype: torch.dtype, threads: int
) -> dict[str, Way]:
    """Each layer comes with whether it gets a residual. Threads compile, and then one times."""
    distinct = {linear_gpu.form(one, 1): (one, adds) for one, adds in layers}.values()
    large = [
        (linear_gpu.arranged(one), adds)
        for one, adds in distinct
        if one.weight.numel() >= _SMALLEST
    ]
    deadline, best, device = time.monotonic() + _SECONDS, {}, torch.cuda.current_device()
    with ThreadPoolExecutor(threads, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        for size in linear_gpu.SIZES:
            forms = {
                linear_gpu.form(one, size): _trials(one, adds, size, dtype) for one, adds in large
            }
            trials = [trial for trials in forms.values() for trial in trials]
            ready = pool.map(lambda trial: time.monotonic() < deadline and trial.compiles(), trials)
            usable = set(compress(trials, ready))
            for form, trials in forms.items():
                if timed := [trial for trial in trials if trial in usable]:
                    best[form] = _fastest(form, timed)
    return best


def _trials(layer: Linear[Tensor], adds: bool, size: int, dtype: torch.dtype) -> list[_Trial]:
    device = layer.weight.device
    x = torch.randn(size, packing.columns_of(layer), dtype=dtype, device=device)
    residual = x.new_zeros(size, len(layer.weight)) if adds else None
    return [_Trial(layer, way, x, residual) for way in linear_gpu.ways(layer, size)]


def _fastest(form: str, trials: list[_Trial]) -> Way:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        times = {trial.way: trial.seconds() for trial in trials}
    log.info(
        "%s: %s",
        form,
        ", ".join(f"{w.kernel}{tuple(w.tiling)} {t * 1e6:.1f} us" for w, t in times.items()),
    )
    times[trials[0].way] *= _MARGIN
    return min(times, key=times.__getitem__)


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # the timed one is queued behind it, so its launch is not counted
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
