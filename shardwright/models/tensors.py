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
    """A whole vector, or a whole matrix as [outputs, inputs].

    One tensor holds all of a layer's experts, with each one's rows after the last one's.
    """

    part: str
    """'embedding', 'layer-007' or 'head'. A rank keeps one file for each of its parts."""
    module: str
    kind: Literal["weight", "bias"]
    shape: tuple[int, ...]
    role: Role
    fused: str
    """The module that holds it in a rank's file, such as `qkv` for `q`."""
    layer: int | None = None
    experts: int = 0
    float32: bool = False

    @property
    def name(self) -> str:
        return f"{self.part}.{self.module}.{self.kind}"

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

    @property
    def member_shape(self) -> tuple[int, ...]:
        """The shape of one expert's part, or of a tensor with no experts."""
        return (self.shape[0] // (self.experts or 1), *self.shape[1:])

    def expert_rows(self, expert: int) -> range:
        rows = self.member_shape[0]
        return range(expert * rows, (expert + 1) * rows)


@dataclass(frozen=True)
class Slice:
    """What one rank holds of a tensor. Rows past the tensor's end are zeros."""

    tensor: TensorSpec
    rows: range
    columns: range
    """range(1) for a vector."""
    experts: range = range(1)
    """It has those rows of each of these experts."""

    @property
    def num_rows(self) -> int:
        return len(self.experts) * len(self.rows)

    def runs(self) -> Iterator[range]:
        """Its rows, numbered as in the whole tensor."""
        pitch = self.tensor.member_shape[0]
        if self.rows == range(pitch):  # whole experts adjoin, so a block can hold several
            yield range(self.experts.start * pitch, self.experts.stop * pitch)
            return
        for start in range(self.experts.start * pitch, self.experts.stop * pitch, pitch):
            yield range(start + self.rows.start, start + self.rows.stop)


@dataclass(frozen=True)
class Module:
    """A linear layer, a norm or an embedding, and one rank's slice of it."""

    name: str
    role: Role
    shape: tuple[int, ...]
    """Of the whole weight, or of one expert's."""
    bias: bool = False
    rows: range | None = None
    """The rank's outputs, if the module is column-parallel in Megatron's sense."""
    columns: range | None = None
    """The rank's inputs, if it is row-parallel: the ranks' outputs are then summed."""
    fused: str | None = None
    """Modules with the same name here are stacked by rows, and run as one matmul."""
    experts: int = 0
    """So many modules alike, if it is an expert's."""
    own_experts: range = range(1)
    float32: bool = False
    """It is stored in float32, whatever the model's dtype."""

    def slices(self, part: str, layer: int | None, is_tp_rank0: bool) -> Iterator[Slice]:
        def tensor(kind: Literal["weight", "bias"], shape: tuple[int, ...]) -> TensorSpec:
            return TensorSpec(
                part=part,
                module=self.name,
                kind=kind,
                shape=(shape[0] * (self.experts or 1), *shape[1:]),
                role=self.role,
                fused=self.fused or self.name,
                layer=layer,
                experts=self.experts,
                float32=self.float32,
            )

        rows = self.rows or range(self.shape[0])
        columns = self.columns or range(math.prod(self.shape[1:]))
        yield Slice(tensor("weight", self.shape), rows, columns, self.own_experts)
        row_parallel = self.columns is not None
        if self.bias and (is_tp_rank0 or not row_parallel):  # a sum must get the bias once
            yield Slice(tensor("bias", self.shape[:1]), rows, range(1), self.own_experts)


def layer_part(layer: int) -> str:
    return f"layer-{layer:03}"
