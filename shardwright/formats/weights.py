"""How one matrix is stored."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from shardwright.formats.dtypes import ITEM_BYTES, Dtype

Element = Literal["float32", "float16", "bfloat16", "int8", "int4", "fp8"]

_STORAGE = {"int4": "uint8", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class WeightFormat:
    """A weight is (its element - its zero point) * its scale. A float matrix has neither."""

    element: Element
    """int4 is stored as q + 8, two to a byte, with the even column in the low half."""
    group_size: int | None = None
    """The columns of a row that share a scale. None is the whole row."""
    scale_dtype: Dtype | None = None
    zero_point: bool = False
    """Zero points have the shape and the dtype of the scales."""
    activations: Literal["int8", "fp8"] | None = None
    """What the input may be quantized to, with a scale for each token. None is weight-only."""

    @property
    def is_quantized(self) -> bool:
        return self.scale_dtype is not None

    @property
    def storage(self) -> str:
        """The dtype of the stored tensor."""
        return storage_dtype(self.element)

    @property
    def values_per_item(self) -> int:
        """The weights in one item of the stored tensor."""
        return 2 if self.element == "int4" else 1

    @property
    def bits(self) -> int:
        return 8 * ITEM_BYTES[self.storage] // self.values_per_item

    @property
    def unpacked(self) -> "WeightFormat":
        """The same with a byte for each weight, as a matrix is before it is packed."""
        return replace(self, element="int8") if self.element == "int4" else self

    def group_within(self, columns: range) -> int:
        """The group size of a slice. Where it cuts a group, scales repeat at a common divisor."""
        if self.group_size is None:
            return len(columns)
        return math.gcd(self.group_size, columns.start, columns.stop)

    def num_groups(self, columns: int) -> int:
        return columns // (self.group_size or columns)


def storage_dtype(element: str) -> str:
    return _STORAGE.get(element, element)
