"""How an engine's matrices are stored."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from shardwright.models.tensors import Tensor

Method = Literal["none", "int8", "int4", "fp8", "gptq", "awq", "smoothquant"]

CALIBRATED = {"gptq": "int4", "awq": "int4", "smoothquant": "int8"}
"""The methods that need text, and the format of their weights."""

_STORAGE = {"int8": "int8", "int4": "uint8", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class Scheme:
    method: Method = "none"
    group_size: int | None = None
    """Columns that share a scale. None is a whole row."""
    zero_points: bool = False
    head: bool = False
    floats: tuple[str, ...] = ()
    """The names of the layers' matrices that are left as they are."""

    @property
    def format(self) -> str:
        return CALIBRATED.get(self.method, self.method)

    @property
    def storage(self) -> str:
        return _STORAGE[self.format]

    @property
    def values_per_byte(self) -> int:
        return 2 if self.format == "int4" else 1

    @property
    def quantizes_activations(self) -> bool:
        """To the type of the weights, with a scale for each token."""
        return self.method in ("fp8", "smoothquant")

    def applies_to(self, tensor: "Tensor") -> bool:
        if tensor.module == "logits":
            return self.head
        return self.method != "none" and tensor.is_layer_matrix and tensor.name not in self.floats

    def groups(self, columns: int) -> int:
        return columns // (self.group_size or columns)

    def group_within(self, columns: range) -> int:
        """The group size of a slice. Where it cuts a group, scales repeat at a common divisor."""
        if self.group_size is None:
            return len(columns)
        return math.gcd(self.group_size, columns.start, columns.stop)
