"""Quantizing the layers in order, each fitted to what the float model computes there.

Two streams of activations go through the model: the float model's, and that of the matrices which
are already rounded. The two matrices that add to the residual aim at the float model's, and so make
up for the errors of all before them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shardwright.calibration.activation_cache import ActivationCache
from shardwright.calibration.forward import Forward, Weights
from shardwright.calibration.moments import Magnitudes, Moments, importance
from shardwright.calibration.smoothing import Smoother
from shardwright.calibration.solving import DAMPINGS, Hessian, Quantizer, Rounded
from shardwright.calibration.work import Work
from shardwright.models import tensors
from shardwright.quantization.quantized import QuantizedCheckpoint, Report
from shardwright.system.progress import Advance


@dataclass(frozen=True)
class _Half:
    """Attention or the MLP."""

    norm: str
    first: str
    second: str


class Calibrator:
    def __init__(
        self,
        result: QuantizedCheckpoint,
        windows: list[list[int]],
        device: str,
        spill: Path | None,
        advance: Advance,
    ) -> None:
        """`result` reads the files that are written here, so that a later attempt can catch up."""
        spec, self._scheme = result.checkpoint.spec, result.scheme
        self._spec, self._result, self._advance = spec, result, advance
        self._spool = partial(ActivationCache, len(windows) * len(windows[0]), spill)
        self._forward = Forward(result.checkpoint, torch.tensor(windows), torch.device(device))
        self._grid, self._balancer = (
            Quantizer(self._scheme, spec.dtype),
            Smoother(spec, self._scheme),
        )
        mlp_norm = "attention_norm" if spec.shared_norm else "mlp_norm"
        self._halves = (_Half("attention_norm", "qkv", "out"), _Half(mlp_norm, "up", "down"))
        self._floats = self._spool(self._forward.embed())
        self._ours = self._spool() if self._scheme.quantizes_activations else self._floats
        self._next = 0

    @torch.inference_mode()
    def write_layer(self, path: Path, layer: int) -> Report:
        """Layers come in order. Those that are passed over must have their files already."""
        while self._next < layer:
            self._run_layer(replaying=True)
        work = self._run_layer(replaying=False)
        work.write(path, self._spec.dtype)
        return work.report

    def _run_layer(self, replaying: bool) -> Work:
        part = tensors.layer_part(self._next)
        work = Work(self._forward.parts[part], self._forward.load(part), self._scheme)
        floats, inputs = self._run_floats(work.weights)
        self._floats = floats[-1]
        if replaying:
            work.weights.clear()
            work.weights, work.waiting = self._forward.load(part, self._result), set()
        else:
            self._balancer.balance(work.weights, inputs, work.waiting)
        if self._scheme.quantizes_activations:  # int8 weights lose too little to need fitting
            for module in sorted(work.waiting):
                work.settle(module, self._plainly(work.weights[f"{module}.weight"]))
        else:
            read = self._ours
            for half, wanted in zip(self._halves, floats, strict=True):
                self._ours = self._run_ours(work, half, read, wanted)
                read = read if self._spec.parallel_residual else self._ours
        self._next += 1
        self._advance(1)
        return work

    def _run_floats(self, weights: Weights) -> tuple[list[ActivationCache], dict[str, Magnitudes]]:
        """The stream after each half, and what each matrix reads."""
        forward, streams = self._forward, [self._spool(), self._spool()]
        inputs = {name: Magnitudes() for h in self._halves for name in (h.first, h.second)}
        for hidden in self._floats:
            read = hidden
            for half, stream in zip(self._halves, streams, strict=True):
                normed = forward.normed(weights, half.norm, read)
                inner = forward.inner(weights, self._next, half.first, normed)
                residual = normed if self._spec.normed_residual else hidden
                stream.append(hidden := forward.project(weights, half.second, inner, residual))
                inputs[half.first].add(normed)
                inputs[half.second].add(inner, importance(hidden))
                read = read if self._spec.parallel_residual else hidden
        return streams, inputs

    def _run_ours(
        self, work: Work, half: _Half, read: ActivationCache, float_sum: ActivationCache
    ) -> ActivationCache:
        forward, weights = self._forward, work.weights

        def normed() -> Iterator[Tensor]:
            return (forward.normed(weights, half.norm, hidden) for hidden in read)

        def residuals() -> Iterator[Tensor]:
            return normed() if self._spec.normed_residual else iter(self._ours)

        if half.first in work.waiting:
            moments = Moments()
            for x in normed():
                moments.add(x)
            self._round(work, half.first, moments.take_hessian())
        inner = self._spool(forward.inner(weights, self._next, half.first, x) for x in normed())
        if half.second in work.waiting:
            moments, bias = Moments(), weights.get(f"{half.second}.bias", 0)
            for x, residual, wanted in zip(inner, residuals(), float_sum, strict=True):
                moments.add(x, wanted.float() - residual - bias, importance(wanted))
            hessian = moments.take_hessian()
            pull = moments.cross.addmm_(weights[f"{half.second}.weight"], hessian, alpha=-1)
            self._round(work, half.second, hessian, pull)
        pairs = zip(inner, residuals(), strict=True)
        return self._spool(forward.project(weights, half.second, *pair) for pair in pairs)

    def _round(self, work: Work, module: str, hessian: Tensor, pull: Tensor | None = None) -> None:
        """`pull` is the sum over tokens of (the wanted output - the matrix's) x^T."""
        grid, weight = self._grid, work.weights[f"{module}.weight"]
        curvature = Hessian.of(hessian) if pull is None or pull.isfinite().all() else None
        if curvature is None:
            work.settle(module, self._plainly(weight), "singular Hessian: rounded plainly")
            return
        target = weight if pull is None else curvature.solve(pull).add_(weight)
        if self._scheme.method == "gptq":
            scales = grid.search_scales(target, curvature.stiffness())
            rounded = grid.with_feedback(target, scales, curvature)
        else:
            rounded = grid.nearest(target, grid.search_scales(target, hessian.diagonal()))
        damping = curvature.damping
        remark = f"singular Hessian: damped by {damping:.0%}" if damping > DAMPINGS[0] else None
        work.settle(module, grid.refit_scales(target, rounded, hessian), remark)

    def _plainly(self, weight: Tensor) -> Rounded:
        return self._grid.nearest(weight, self._grid.peak_scales(weight))
