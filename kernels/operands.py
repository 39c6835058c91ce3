"""Descriptions of operands, over real tensors or mere shapes. Using them needs no torch."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from shardwright.formats.weights import WeightFormat

T = TypeVar("T")

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

PAGE = 64
"""The tokens in one page of the KV cache."""


@dataclass(frozen=True)
class Norm(Generic[T]):
    """An RMS norm, or with a bias a layer norm. Both accumulate in float32."""

    weight: T
    bias: T | None
    eps: float
    unit_offset: bool = False
    """The multiplier is 1 + weight, summed in float32."""


@dataclass(frozen=True)
class Linear(Generic[T]):
    """activation(norm(x) @ weight.T + bias), to which the caller may add a residual."""

    weight: T
    """[N, K / format.values_per_item], in the format's storage dtype."""
    format: WeightFormat
    """Its `group_size` is that of this rank's slice."""
    scale: T | None = None
    """[N, groups]. The scales of int4 may be negative."""
    bias: T | None = None
    norm: Norm[T] | None = None
    activation: Activation | None = None
    gated: bool = False
    """The activation of the first half of the features multiplies the second half."""
    zero: T | None = None
    """Of the scale's shape and dtype: a weight is (its value - zero) * scale."""

    @property
    def quantize_activations(self) -> bool:
        return self.format.activations is not None
