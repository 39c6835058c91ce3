"""Descriptions of operands, over real tensors or mere shapes. Using them needs no torch."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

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


@dataclass(frozen=True)
class Linear(Generic[T]):
    """activation(norm(x) @ weight.T + bias), to which the caller may add a residual."""

    weight: T
    """[N, K]. The dtype gives the format: a float, int8, float8, or uint8 [N, K / 2] for int4."""
    scale: T | None = None
    """[N, groups]. The scales of int4 may be negative."""
    bias: T | None = None
    norm: Norm[T] | None = None
    activation: Activation | None = None
    gated: bool = False
    """The activation of the first half of the features multiplies the second half."""
    zero: T | None = None
    """Of the scale's shape and dtype: a weight is (its value - zero) * scale."""
    quantize_activations: bool = False
    """The input may be rounded to the weight's 8-bit type, with a scale for each token."""
