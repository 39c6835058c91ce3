"""How one matrix is stored."""

import math
from dataclasses import dataclass
from typing import Literal, cast

from shardwright.formats.dtypes import ITEM_BYTES, Dtype

Element = Literal["float32", "float16", "bfloat16", "int8", "int4", "fp8", "fp4"]
ScaleDtype = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"]

_STORAGE = {
    "int4": "uint8",
    "fp4": "uint8",
    "fp8": "float8_e4m3fn",
    "e4m3": "float8_e4m3fn",
    "e8m0": "uint8",
}
_PADDED_GROUP, _PADDED_WIDTH = 32, 128  # the GPU's fast kernels take multiples of these


@dataclass(frozen=True)
class WeightFormat:
    """A weight is (its element - its zero point) * its scale * its row's global scale.

    A float matrix has only the elements. Every row has scales of its own, so rows can be cut and
    stacked freely: a scale that several rows share is repeated.
    """

    element: Element
    """int4 is stored as q + 8 and fp4 as an e2m1 code: two to a byte, the even column low."""
    group_size: int | None = None
    """The columns of a row that share a scale. None is the whole row."""
    scale_dtype: ScaleDtype | None = None
    """e8m0 is a byte s that stands for 2 ** (s - 127)."""
    zero_point: bool = False
    """Zero points have the shape and the dtype of the scales."""
    activations: Literal["int8", "fp8"] | None = None
    """What the input may be quantized to, with a scale for each token. None is weight-only."""
    dtype: Dtype | None = None
    """Of the input and the output, if the scales have another."""
    block_rows: int = 1
    """The consecutive rows of the published matrix that share their scales."""
    act_order: bool = False
    """A group's columns are scattered (GPTQ's desc_act). A rank holds them sorted by group."""

    @property
    def is_quantized(self) -> bool:
        return self.scale_dtype is not None

    @property
    def has_global_scale(self) -> bool:
        """e4m3 scales have a short range, which a float32 for each row moves."""
        return self.scale_dtype == "e4m3"

    @property
    def compute_dtype(self) -> Dtype:
        """Of the input and the output."""
        return cast(Dtype, self.dtype or self.scale_dtype or self.element)

    @property
    def name(self) -> str:
        """As `quantize` calls it."""
        if self.element == "fp4":
            return "nvfp4" if self.has_global_scale else "mxfp4"
        return "fp8-block" if self.element == "fp8" and self.group_size else self.element

    @property
    def storage(self) -> str:
        """The dtype of the stored tensor."""
        return storage_dtype(self.element)

    @property
    def scale_storage(self) -> str:
        """The dtype of the stored scales."""
        assert self.scale_dtype
        return storage_dtype(self.scale_dtype)

    @property
    def values_per_item(self) -> int:
        """The weights in one item of the stored tensor."""
        return 2 if self.element in ("int4", "fp4") else 1

    @property
    def bits(self) -> int:
        return 8 * ITEM_BYTES[self.storage] // self.values_per_item

    def group_within(self, columns: range) -> int:
        """The group size of a slice. Where it cuts a group, scales repeat at a common divisor."""
        if self.group_size is None:
            return len(columns)
        return math.gcd(self.group_size, columns.start, columns.stop)

    def layout_of(self, columns: range, width: int) -> tuple[int, int]:
        """The group size and the number of columns with which a rank holds a slice of a matrix."""
        if not (self.act_order and self.group_size):
            return self.group_within(columns), len(columns)
        if len(columns) == width:
            return self.group_size, width
        # Each of the source's groups may leave one smaller group all but empty.
        size = math.gcd(self.group_size, _PADDED_GROUP)
        most = (len(columns) + self.num_groups(width) * (size - 1)) // size * size
        return size, min(math.ceil(most / _PADDED_WIDTH) * _PADDED_WIDTH, width)

    def num_groups(self, columns: int) -> int:
        """The last may be partial."""
        return math.ceil(columns / (self.group_size or columns))


def storage_dtype(element: str) -> str:
    return _STORAGE.get(element, element)


def fp8(
    dtype: Dtype,
    block: tuple[int, int] | None = None,
    activations: Literal["fp8"] | None = None,
) -> WeightFormat:
    """FP8 with float32 scales: one for each block of (rows, columns), or else for each row."""
    rows, columns = block or (1, None)
    own = None if dtype == "float32" else dtype
    return WeightFormat(
        "fp8", columns, "float32", activations=activations, dtype=own, block_rows=rows
    )


def mxfp4(dtype: Dtype) -> WeightFormat:
    """The Open Compute Project's microscaling FP4."""
    return WeightFormat("fp4", group_size=32, scale_dtype="e8m0", dtype=dtype)


def nvfp4(dtype: Dtype) -> WeightFormat:
    return WeightFormat("fp4", group_size=16, scale_dtype="e4m3", dtype=dtype)
