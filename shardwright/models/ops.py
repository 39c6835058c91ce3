"""The operations that a layer asks of whoever runs it.

A layer's forward pass is written once against `Ops`, for any tensor type T. The runtime gives it
torch tensors and kernels, calibration adds hooks, and a compiler gives it mere shapes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from shardwright.formats.weights import WeightFormat
from shardwright.kernels.operands import Activation, Linear, Norm, RoutedExperts
from shardwright.models.mixer_ops import MixerOp
from shardwright.models.norms import NormSpec
from shardwright.models.parallel import TPRank

T = TypeVar("T")

Forward = Callable[[T, T | None, Any], T]
"""(input, residual to add or None, the step's attention metadata) -> [tokens, hidden]"""


@dataclass(frozen=True)
class DenseBlock(Generic[T]):
    """Linear layers in a row: the unit that a backend compiles and runs."""

    name: str
    linears: Mapping[str, Linear[T]]
    """By module, in order."""
    residual: bool = False
    """Whether it is given a tensor to add to its output."""


class Ops(Protocol[T]):
    def dense(self, block: DenseBlock[T]) -> Callable[[T, T | None], T]:
        """A function of the input and the residual."""

    def mixer(self, op: MixerOp[T]) -> Callable[..., T]:
        """A function of the op's input tensors, and then of the step's attention metadata."""

    def experts(self, op: RoutedExperts[T]) -> Callable[[T, T | None, T | None], T]:
        """A function of the input, the shared expert's output and the residual."""

    def scale(self, x: T, factor: T | float) -> T: ...

    def normalize(self, x: T, norm: Norm[T]) -> T: ...

    def add_norm(self, x: T, norm: Norm[T] | None, residual: T) -> T:
        """residual + norm(x)"""

    def all_reduce(self, partial: T) -> T:
        """The sum over the tensor-parallel ranks."""


@dataclass(frozen=True)
class Weights(Generic[T]):
    """The tensors of one part on one rank, by their names in its file."""

    tensors: Mapping[str, T]
    formats: Mapping[str, WeightFormat]
    """Of the matrices."""

    def linear(
        self,
        module: str,
        norm: Norm[T] | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear[T]:
        return Linear(
            weight=self.tensors[f"{module}.weight"],
            format=self.formats[f"{module}.weight"],
            scale=self.tensors.get(f"{module}.scale"),
            zero=self.tensors.get(f"{module}.zero"),
            global_scale=self.tensors.get(f"{module}.global_scale"),
            input_order=self.tensors.get(f"{module}.input_order"),
            bias=self.tensors.get(f"{module}.bias"),
            norm=norm,
            activation=activation,
            gated=gated,
        )

    def norm(self, module: str, spec: NormSpec) -> Norm[T]:
        weight, bias = self.tensors[f"{module}.weight"], self.tensors.get(f"{module}.bias")
        return Norm(weight, bias, spec.eps, spec.unit_offset)


@dataclass(frozen=True)
class LayerContext(Generic[T]):
    """All that a mixer or a feed-forward part is bound to."""

    layer: int
    tp: TPRank
    weights: Weights[T]
    ops: Ops[T]
