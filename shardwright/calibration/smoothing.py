"""Smoothing: multiply a matrix's columns, and divide whatever produces its input, before rounding.

The layer computes what it did. SmoothQuant (Xiao et al., 2022) so moves outliers from the
activations into the weights, and AWQ (Lin et al., 2023) protects the most active columns.
"""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from shardwright.calibration.forward import FloatWeights
from shardwright.calibration.solving import Quantizer
from shardwright.calibration.statistics import Magnitudes
from shardwright.formats.weights import WeightFormat
from shardwright.models.layer import LayerSpec
from shardwright.models.smoothing import SmoothingPair

_SMOOTHQUANT_ALPHA = 0.5
_AWQ_ALPHAS = (0.0, 0.15, 0.3, 0.45, 0.6)
_SAMPLED_ROWS = 128
_MAX_FACTOR = 32.0  # relative to the median factor, so that float16 holds what is scaled


def smooth(
    layer: LayerSpec,
    weights: FloatWeights,
    inputs: Mapping[str, Magnitudes],
    formats: Mapping[str, WeightFormat],
    parameters: Collection[str] = (),
) -> dict[str, Tensor]:
    """Change `weights`. Returns the factors on the columns of each matrix that reads a norm.

    Only matrices that are to be quantized, to these `formats`, are smoothed. `parameters`, such as
    a router, never are, but their columns follow the norm that they read.
    """
    for sublayer in layer.sublayers:
        for pair in sublayer.body.smoothing_pairs():
            if pair.producer in formats and pair.consumer in formats:
                smooth_pair(weights, pair, inputs[pair.consumer], formats[pair.consumer])
    scaled = {}
    for norm, readers in layer.smoothable_norms().items():
        rounded = [reader for reader in readers if reader not in parameters]
        if all(reader in formats for reader in rounded):
            matrices = [weights[f"{reader}.weight"] for reader in rounded]
            format = formats[rounded[0]]
            factors = _factors(matrices, inputs[rounded[0]], (1, 1, -1), format)
            factors = _divide_norm(weights, norm, factors, layer.norm.unit_offset, format)
            for reader in readers:
                weights[f"{reader}.weight"] *= factors
                scaled[reader] = factors
    return scaled


def _divide_norm(
    weights: FloatWeights, norm: str, factors: Tensor, unit_offset: bool, format: WeightFormat
) -> Tensor:
    """Returns the factors that the norm really has, once it is rounded to the model's dtype."""
    offset, weight = 1.0 if unit_offset else 0.0, weights[f"{norm}.weight"]
    stored = _rounded((weight + offset) / factors - offset, format)
    usable = (stored + offset != 0) & stored.isfinite()
    factors = ((weight + offset) / (stored + offset)).where(usable, 1)
    weights[f"{norm}.weight"] = stored.where(usable, weight)
    if (bias := weights.get(f"{norm}.bias")) is not None:
        weights[f"{norm}.bias"] = _rounded(bias / factors, format)
    return factors


def smooth_pair(
    weights: FloatWeights, pair: SmoothingPair, seen: Magnitudes, format: WeightFormat
) -> Tensor:
    """Returns what the channels between the two are now divided by."""
    matrix, rows = weights[f"{pair.consumer}.weight"], slice(-pair.channels, None)
    # [groups, times that each is read, channels of a group]: the repeats share their factors.
    shape = (pair.groups, matrix.shape[1] // pair.channels, pair.channels // pair.groups)
    factors = _factors([matrix], seen, shape, format)
    matrix *= factors
    factors = factors.view(shape)[:, 0].flatten()
    weights[f"{pair.producer}.weight"][rows] /= factors[:, None]
    if (bias := weights.get(f"{pair.producer}.bias")) is not None:
        bias[rows] = _rounded(bias[rows] / factors, format)
    return factors


def _rounded(vector: Tensor, format: WeightFormat) -> Tensor:
    """Vectors are stored in the model's dtype."""
    return vector.to(getattr(torch, format.compute_dtype)).float()


def _factors(
    matrices: list[Tensor], seen: Magnitudes, shape: tuple[int, int, int], format: WeightFormat
) -> Tensor:
    """For each column. Those along the middle axis of `shape` get the same factor."""

    def shared(sizes: Tensor) -> Tensor:
        return sizes.view(shape).amax(1, keepdim=True).expand_as(sizes.view(shape)).flatten()

    if format.activations:
        columns = torch.stack([matrix.abs().amax(0) for matrix in matrices]).amax(0)
        alpha = _SMOOTHQUANT_ALPHA
        return _powers(shared(seen.peaks), alpha, shared(columns), 1 - alpha)
    columns = torch.stack([matrix.norm(dim=0) for matrix in matrices]).norm(dim=0)
    sizes, columns = shared(seen.squares).sqrt(), shared(columns)
    sample = torch.cat([matrix[:: math.ceil(len(matrix) / _SAMPLED_ROWS)] for matrix in matrices])
    candidates = [
        _powers(sizes, alpha, columns, beta) for alpha in _AWQ_ALPHAS for beta in (0, 0.5)
    ]
    return min(candidates, key=lambda factors: _loss(sample, factors, seen, format))


def _loss(sample: Tensor, factors: Tensor, seen: Magnitudes, format: WeightFormat) -> float:
    """The squared error of the outputs, if the inputs were uncorrelated."""
    scaled = sample * factors
    errors = Quantizer(format).round_to_nearest(scaled).dequantized() - scaled
    return float(errors.square_().sum(0) @ (seen.squares / factors.square()))


def _powers(inputs: Tensor, alpha: float, columns: Tensor, beta: float) -> Tensor:
    """inputs**alpha / columns**beta, around 1. A dead channel keeps the factor 1."""
    factors = inputs**alpha / columns**beta
    alive = (inputs > 0) & (columns > 0) & factors.isfinite()
    median = factors.where(alive, torch.nan).nanmedian()
    return (factors / median).clamp(1 / _MAX_FACTOR, _MAX_FACTOR).where(alive, 1)
