"""The dtypes of stored tensors, by the names that torch gives them."""

from typing import Literal

Dtype = Literal["float32", "float16", "bfloat16"]
"""What a model computes in."""

ITEM_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
}
