"""A model's canonical tensors, which have the same names and orientation in every family."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

EMBEDDING, HEAD = "embedding", "head"

Role = Literal["linear", "norm", "embedding", "head", "parameter", "buffer"]
"""A `parameter`, such as a router or a convolution, is never quantized. Nor is a `buffer`, which
published parameter counts also leave out."""


@dataclass(frozen=True)
class TensorSpec:
    """A whole vector, or a whole matrix as [outputs, inputs]."""

    part: str
    """'embedding', 'layer-007' or 'head'. A rank keeps one file for each of its parts."""
    module: str
    kind: Literal["weight", "bias"]
    shape: tuple[int, ...]
    role: Role
    fused: str
    """The module that holds it in a rank's file, such as `qkv` for `q`."""
    layer: int | None = None
    expert: int | None = None
    float32: bool = False

    @property
    def name(self) -> str:
        expert = "" if self.expert is None else f".{self.expert}"
        return f"{self.part}.{self.module}{expert}.{self.kind}"

    @property
    def stored_name(self) -> str:
        """The part and the tensor in a rank's file. All that is stored there shares a format."""
        return f"{self.part}.{self.fused}.{self.kind}"

    @property
    def is_layer_matrix(self) -> bool:
        return self.role == "linear" and self.kind == "weight"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Slice:
    """What one rank holds of a tensor. Rows past the tensor's end are zeros."""

    tensor: TensorSpec
    rows: range
    columns: range
    """range(1) for a vector."""


@dataclass(frozen=True)
class Module:
    """A linear layer, a norm or an embedding, and one rank's slice of it."""

    name: str
    role: Role
    shape: tuple[int, ...]
    """Of the whole weight."""
    bias: bool = False
    rows: range | None = None
    """The rank's outputs, if the module is column-parallel in Megatron's sense."""
    columns: range | None = None
    """The rank's inputs, if it is row-parallel: the ranks' outputs are then summed."""
    fused: str | None = None
    """Modules with the same name here are stacked by rows, and run as one matmul."""
    expert: int | None = None
    """The experts of a module are stacked along a leading axis."""
    float32: bool = False
    """It is stored in float32, whatever the model's dtype."""

    def slices(self, part: str, layer: int | None, is_tp_rank0: bool) -> Iterator[Slice]:
        def tensor(kind: Literal["weight", "bias"], shape: tuple[int, ...]) -> TensorSpec:
            fused = self.fused or self.name
            return TensorSpec(
                part, self.name, kind, shape, self.role, fused, layer, self.expert, self.float32
            )

        rows = self.rows or range(self.shape[0])
        columns = self.columns or range(math.prod(self.shape[1:]))
        yield Slice(tensor("weight", self.shape), rows, columns)
        row_parallel = self.columns is not None
        if self.bias and (is_tp_rank0 or not row_parallel):  # a sum must get the bias once
            yield Slice(tensor("bias", self.shape[:1]), rows, range(1))


def layer_part(layer: int) -> str:
    return f"layer-{layer:03}"
