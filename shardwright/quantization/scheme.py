"""How an engine's matrices are stored."""

import math
from dataclasses import dataclass
from typing import Literal

from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import Tensor
from shardwright.pipelines.system.errors import ShardwrightError

Method = Literal["none", "int8", "int4", "fp8"]

_STORAGE = {"int8": "int8", "int4": "uint8", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class Scheme:
    method: Method = "none"
    group_size: int | None = None
    """Columns that share a scale. None is a whole row."""

    @property
    def storage(self) -> str:
        return _STORAGE[self.method]

    @property
    def values_per_byte(self) -> int:
        return 2 if self.method == "int4" else 1

    @property
    def quantizes_activations(self) -> bool:
        return self.method == "fp8"

    def applies_to(self, tensor: Tensor) -> bool:
        return self.method != "none" and tensor.is_layer_matrix

    def group_within(self, columns: range) -> int:
        """The group size of a slice. Where it cuts a group, scales repeat at a common divisor."""
        if self.group_size is None:
            return len(columns)
        return math.gcd(self.group_size, columns.start, columns.stop)


def choose_scheme(spec: ModelSpec, method: Method, group_size: int | None = None) -> Scheme:
    """The scheme that a recipe asks for, with its default group size settled."""
    if method in ("none", "fp8"):  # the group size of a sweep over methods does not concern these
        return Scheme(method)
    common = math.gcd(spec.hidden, spec.heads * spec.head_dim, spec.mlp_width)
    if group_size is None:
        return Scheme(method, math.gcd(common, 128) if method == "int4" else None)
    if common % group_size:
        fitting = [str(size) for size in (16, 32, 64, 128, 256) if common % size == 0]
        raise ShardwrightError(
            f"quantize.group_size={group_size} does not divide this model's widths. "
            f"Use a divisor of {common}, such as {', '.join(fitting) or common}."
        )
    return Scheme(method, group_size)
