"""Scaling a matrix's columns, and whatever makes its input the other way, before any rounding.

The layer computes what it did, but the hard work is shared out more evenly.
"""

from collections.abc import Mapping, Set

import torch
from torch import Tensor

from shardwright.calibration.forward import Weights
from shardwright.calibration.moments import Magnitudes
from shardwright.calibration.solving import Quantizer
from shardwright.models.spec import ModelSpec
from shardwright.quantization.scheme import Scheme

_SMOOTHING = 0.5
_STRENGTHS = (0.0, 0.15, 0.3, 0.45, 0.6)
_SAMPLED_ROWS = 128
_MOST = 32.0  # no factor is further from the typical one, so that float16 holds what it scales


class Smoother:
    def __init__(self, spec: ModelSpec, scheme: Scheme) -> None:
        self._spec, self._grid = spec, Quantizer(scheme, spec.dtype)
        self._smooths, self._dtype = scheme.quantizes_activations, getattr(torch, spec.dtype)

    def balance(
        self, weights: Weights, inputs: Mapping[str, Magnitudes], modules: Set[str]
    ) -> None:
        """Change `weights`. Of the matrices, only those in `modules` are touched."""
        spec = self._spec
        if {"qkv", "out"} <= modules:
            values = spec.kv_heads * spec.head_dim
            self._after_matrix(weights, "qkv", values, "out", inputs["out"])
        if {"up", "down"} <= modules and spec.gated:
            self._after_matrix(weights, "up", spec.mlp_width, "down", inputs["down"])
        readers = {"attention_norm": ["qkv"], "mlp_norm": ["up"]}
        for norm, names in (
            {"attention_norm": ["qkv", "up"]} if spec.shared_norm else readers
        ).items():
            if set(names) <= modules and not spec.normed_residual:
                self._after_norm(weights, norm, names, inputs[names[0]])

    def _after_norm(
        self, weights: Weights, norm: str, readers: list[str], seen: Magnitudes
    ) -> None:
        matrices, before = (
            [weights[f"{name}.weight"] for name in readers],
            weights[f"{norm}.weight"],
        )
        after = (before / self._factors(matrices, seen, (1, 1, -1))).to(self._dtype).float()
        # The factors that the rounded norm really has.
        factors = (before / after).where((after != 0) & after.isfinite(), 1)
        for name in weights.keys() & {f"{norm}.weight", f"{norm}.bias"}:
            weights[name] = (weights[name] / factors).to(self._dtype).float()
        for matrix in matrices:
            matrix *= factors

    def _after_matrix(
        self, weights: Weights, maker: str, rows: int, reader: str, seen: Magnitudes
    ) -> None:
        """The maker's last rows pass through linearly. Heads with one KV head share its factors."""
        matrix = weights[f"{reader}.weight"]
        heads = self._spec.kv_heads if maker == "qkv" else 1
        shape = (heads, matrix.shape[1] // rows, rows // heads)
        factors = self._factors([matrix], seen, shape)
        matrix *= factors
        factors = factors.view(shape)[:, 0].flatten()
        weights[f"{maker}.weight"][-rows:] /= factors[:, None]
        if (bias := weights.get(f"{maker}.bias")) is not None:
            bias[-rows:] = (bias[-rows:] / factors).to(self._dtype)

    def _factors(
        self, matrices: list[Tensor], seen: Magnitudes, shape: tuple[int, int, int]
    ) -> Tensor:
        def shared(sizes: Tensor) -> Tensor:
            return sizes.view(shape).amax(1, keepdim=True).expand_as(sizes.view(shape)).flatten()

        if self._smooths:
            columns = torch.stack([matrix.abs().amax(0) for matrix in matrices]).amax(0)
            return _powers(shared(seen.peaks), _SMOOTHING, shared(columns), 1 - _SMOOTHING)
        columns = torch.stack([matrix.norm(dim=0) for matrix in matrices]).norm(dim=0)
        sizes, columns = shared(seen.squares).sqrt(), shared(columns)
        sample = torch.cat([matrix[:: -(-len(matrix) // _SAMPLED_ROWS)] for matrix in matrices])
        candidates = [_powers(sizes, s, columns, c) for s in _STRENGTHS for c in (0, 0.5)]
        return min(candidates, key=lambda factors: self._loss(sample, factors, seen))

    def _loss(self, sample: Tensor, factors: Tensor, seen: Magnitudes) -> float:
        scaled = sample * factors
        errors = self._grid.nearest(scaled, self._grid.peak_scales(scaled)).dequantized() - scaled
        return float(errors.square_().sum(0) @ (seen.squares / factors.square()))


def _powers(inputs: Tensor, strength: float, columns: Tensor, evening: float) -> Tensor:
    """A dead channel keeps the factor 1."""
    factors = inputs**strength / columns**evening
    alive = (inputs > 0) & (columns > 0) & factors.isfinite()
    typical = factors.where(alive, torch.nan).nanmedian()
    return (factors / typical).clamp(1 / _MOST, _MOST).where(alive, 1)
