"""What stored weights mean. This is the definition that every kernel is tested against."""

import numpy as np

from shardwright.formats.floats import Array, from_e8m0, from_fp4, from_fp8, to_float32
from shardwright.formats.weights import WeightFormat


def dequantize(
    format: WeightFormat,
    weight: Array,
    scale: Array | None = None,
    zero: Array | None = None,
    global_scale: Array | None = None,
) -> Array:
    """float32 [rows, columns], from a stored matrix and its [rows, groups] scales and zero points.

    bfloat16 and fp8 come as their bits, in uint16 and uint8. A global scale is one for each row.
    """
    values = _elements(format, weight)
    if scale is None:
        return values
    groups = values.reshape(*scale.shape, -1)
    if zero is not None:
        groups -= to_float32(zero)[..., None]
    groups *= scale_values(format, scale, global_scale)[..., None]
    return groups.reshape(values.shape)


def scale_values(format: WeightFormat, scale: Array, global_scale: Array | None = None) -> Array:
    """What multiplies each group, in float32."""
    match format.scale_dtype:
        case "e8m0":
            return from_e8m0(scale)
        case "e4m3":
            assert global_scale is not None
            return from_fp8(scale) * global_scale.reshape(-1, 1)
        case _:
            return to_float32(scale)


def pack(format: WeightFormat, elements: Array) -> Array:
    """A matrix as it is stored, from a byte for each weight: an int8, or a float's bits."""
    if format.values_per_item == 1:
        return elements
    offset = 8 if format.element == "int4" else 0
    pairs: Array = np.add(elements, offset, order="C").view(np.uint16)
    pairs |= pairs >> 4
    return pairs.astype(np.uint8)


def _elements(format: WeightFormat, weight: Array) -> Array:
    match format.element:
        case "int4":
            nibbles = np.stack([weight & 15, weight >> 4], axis=-1).reshape(len(weight), -1)
            return np.subtract(nibbles, 8, dtype=np.float32)
        case "fp4":
            return from_fp4(weight)
        case "fp8":
            return from_fp8(weight)
        case _:
            return to_float32(weight)
