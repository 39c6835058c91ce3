"""Descriptions of operands, over real tensors or mere shapes. Using them needs no torch."""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar, cast

from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import WeightFormat

T = TypeVar("T")

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

PAGE = 64
"""The tokens in one page of the KV cache."""
DELTA_CHUNK = 32
"""The tokens that a GPU solves at once in the delta rule's chunked form."""


@dataclass(frozen=True)
class Norm(Generic[T]):
    """An RMS norm, or with a bias a layer norm. Both accumulate in float32."""

    weight: T
    bias: T | None
    eps: float
    unit_offset: bool = False
    """The multiplier is 1 + weight, summed in float32."""


@dataclass(frozen=True)
class ClampedSwiglu:
    """(up + 1) * gate * sigmoid(alpha * gate), with gate <= limit and |up| <= limit."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class Gemm:
    """A linear layer without its tensors: what decides which kernels run it, in what memory."""

    format: WeightFormat
    dtype: Dtype
    """Of the input and the output."""
    rows: int
    columns: int
    normed: bool = False
    gated: bool = False
    experts: int = 0
    """The matrices that the rows hold, in a stack of experts."""

    @property
    def outputs(self) -> int:
        """The features that a token gets: in a stack, from one expert."""
        return self.matrix_rows // 2 if self.gated else self.matrix_rows

    @property
    def matrix_rows(self) -> int:
        return self.rows // (self.experts or 1)

    @property
    def group_size(self) -> int:
        return self.format.group_size or self.columns

    @property
    def block_k(self) -> int:
        """The columns that a kernel takes at a time: a power of two, all in one group."""
        return math.gcd(self.group_size, 128)

    @property
    def tile_k(self) -> int:
        """The columns of one step of the portable matmul. It joins blocks that are too narrow."""
        if self.dtype == "float32":
            return 32
        if self.experts and not self.format.is_quantized:
            return 64  # which leaves shared memory for tall tiles
        if self.block_k >= 64 or (self.block_k == 32 and self.format.values_per_item == 1):
            return self.block_k
        return 128 if self.columns % 128 == 0 else 64

    @property
    def is_repacked_on_gpu(self) -> bool:
        return self.format.element == "int4" and self.dtype != "float32" and self.block_k >= 32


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
    """Whole numbers, of the scale's shape and dtype: a weight is (its value - zero) * scale."""
    global_scale: T | None = None
    """float32 [N], if the format has one."""
    input_order: T | None = None
    """int32 [K]: the input that each column multiplies. A backend gathers them for the kernel."""
    repacked: bool = False
    """The weight keeps its shape, but its values are in the order of `kernels/packing.py`."""
    experts: int = 0
    """The matrices that it stacks. See `RoutedExperts.stacks`."""
    clamp: ClampedSwiglu | None = None
    """In a stack, it replaces the activation."""

    @property
    def gemm(self) -> Gemm:
        rows, items = cast(Any, self.weight).shape
        return Gemm(
            format=self.format,
            dtype=self.format.compute_dtype,
            rows=rows,
            columns=items * self.format.values_per_item,
            normed=self.norm is not None,
            gated=self.gated,
            experts=self.experts,
        )


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits choose a token's experts, and weigh them."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """The chosen scores are divided by their sum."""
    groups: int = 1
    top_groups: int = 1
    """Experts come only from so many groups: those whose two best scores have the largest sum."""
    scale: float = 1.0
    """The factor on the weights."""
    logit_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class RoutedExperts(Generic[T]):
    """One rank's part of the weighted sum of each token's experts."""

    routing: Routing
    count: int
    """Of all ranks."""
    own: range
    """This rank's experts, whole or in part."""
    router: Linear[T]
    """float32 [count, hidden]"""
    up: Linear[T]
    """[2 * experts * width, hidden]: each expert's gate, and then each expert's up."""
    down: Linear[T]
    """[experts * hidden, width]"""
    correction: T | None = None
    """float32 [count]. It is added to the scores for the choice, and not for the weights."""
    expert_scale: T | None = None
    """float32 [count]: a factor on each expert's weight."""
    clamp: ClampedSwiglu | None = None
    shared_gate: bool = False
    """The router has one more row, whose sigmoid multiplies the shared expert's output."""

    @property
    def stacks(self) -> tuple[Linear[T], Linear[T]]:
        """`up` and `down` as a grouped GEMM takes them, after the norm."""
        up = replace(self.up, experts=len(self.own), norm=None, clamp=self.clamp)
        return up, replace(self.down, experts=len(self.own))

    @property
    def gemms(self) -> tuple[Gemm, Gemm]:
        """Of one expert's up and down."""
        up, down, experts = self.up.gemm, self.down.gemm, len(self.own)
        return replace(up, rows=up.rows // experts), replace(down, rows=down.rows // experts)
