"""Rounding errors of the size that the engine's precisions make.

The reference runs each step twice, stacked along the batch: exactly, and with these errors. How far
the two end up apart is the noise that a correct engine is allowed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.formats.weights import WeightFormat, storage_dtype
from shardwright.kernels.linear import fake_quantize

_SHIFT = 0.77  # moves a value off the dtype's grid, so that one which is on it is rounded too
_FLOAT32_SHARE = 2**-7  # of bfloat16's errors: long sums in float32 lose more than one rounding


@dataclass(frozen=True)
class Rounding:
    dtype: torch.dtype
    cache_dtype: torch.dtype

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding."""
        if self.dtype == torch.float32:
            return _FLOAT32_SHARE * torch.finfo(torch.bfloat16).eps / 2
        return torch.finfo(self.dtype).eps / 2

    def stored(self, x: Tensor) -> Tensor:
        """An activation that is kept in the model's dtype."""
        if self.dtype == torch.float32:
            return x.lerp((x * _SHIFT).bfloat16().float().div_(_SHIFT), _FLOAT32_SHARE)
        return (x * _SHIFT).to(self.dtype).float().div_(_SHIFT)

    def multiplied(self, x: Tensor, format: WeightFormat | None) -> Tensor:
        """The input of a matrix of this format."""
        x = self.stored(x)
        if format and format.activations:
            return _by_rows(x, getattr(torch, storage_dtype(format.activations)))
        return x

    def cached(self, x: Tensor) -> Tensor:
        """Keys or values, with a head along the last axis."""
        return _by_rows(x, self.cache_dtype) if self.cache_dtype.itemsize == 1 else x


def _by_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return fake_quantize(x.reshape(-1, x.shape[-1]), dtype).view(x.shape)
