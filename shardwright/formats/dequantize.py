"""What stored weights mean. This is the definition that every kernel is tested against."""

import numpy as np

from shardwright.formats.floats import Array, from_fp8, to_float32
from shardwright.formats.weights import WeightFormat


def dequantize(
    format: WeightFormat, weight: Array, scale: Array | None = None, zero: Array | None = None
) -> Array:
    """float32 [rows, columns], from a stored matrix and its [rows, groups] scales and zero points.

    bfloat16 and fp8 come as their bits, in uint16 and uint8.
    """
    values = _elements(format, weight)
    if scale is None:
        return values
    groups = values.reshape(*scale.shape, -1)
    if zero is not None:
        groups -= to_float32(zero)[..., None]
    groups *= to_float32(scale)[..., None]
    return groups.reshape(values.shape)


def pack(format: WeightFormat, elements: Array) -> Array:
    """A matrix as it is stored, from one int8, or one byte of fp8, for each weight."""
    if format.element != "int4":
        return elements
    pairs: Array = np.add(elements, 8, order="C").view(np.uint16)
    pairs |= pairs >> 4
    return pairs.astype(np.uint8)


def _elements(format: WeightFormat, weight: Array) -> Array:
    match format.element:
        case "int4":
            nibbles = np.stack([weight & 15, weight >> 4], axis=-1).reshape(len(weight), -1)
            return np.subtract(nibbles, 8, dtype=np.float32)
        case "fp8":
            return from_fp8(weight)
        case _:
            return to_float32(weight)
