"""Our formats as compressed-tensors spells them: in a config, and as a matrix's tensors."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardwright.checkpoints.safetensors import Stream
from shardwright.exporting.limits import is_packed_in_words
from shardwright.formats.dequantize import pack
from shardwright.formats.floats import Array, to_float32
from shardwright.formats.weights import WeightFormat
from shardwright.models.families.keys import Config
from shardwright.system.errors import ShardwrightError

HEAD = "lm_head"


def quantization_config(
    modules: Mapping[WeightFormat, Mapping[str, int]], floats: list[str]
) -> Config:
    """`modules` has those of each format with their columns. `floats` are the layers' others."""
    has_head = any(HEAD in own for own in modules.values())
    groups = [_group(format, own) for format, own in modules.items()]
    if len(groups) == 1:  # vLLM's head is no `Linear`, so it is quantized only if it is named
        groups[0]["targets"] = ["Linear", HEAD] if has_head else ["Linear"]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": floats if has_head else [*floats, HEAD],
    }


def streams(ours: Sequence[Stream], format: WeightFormat) -> list[Stream]:
    """From a matrix's tensors in an engine. `format` is that of the whole matrix."""
    values, scales, *others = ours
    name, (rows, width) = values.name, values.shape
    scales = replace(scales, name=f"{name}_scale")
    if format.element == "fp4":
        by_matrix = [_global_scale(name, one) for one in others]
        return [scales, replace(values, name=f"{name}_packed"), *by_matrix]
    if format.element == "fp8" and format.group_size:
        return [_block_scales(scales, format, width), values]
    if not is_packed_in_words(format):
        return [scales, values]
    words = (_offset_binary(block, format) for block in values.blocks)
    shape = np.array([rows, width * format.values_per_item], np.int64)
    found = [
        scales,
        Stream(f"{name}_packed", "int32", (rows, width // 4), words),
        Stream(f"{name}_shape", "int64", (2,), [shape]),
    ]
    for zero in others:
        size = (rows // (32 // format.bits), zero.shape[1])
        found.append(Stream(f"{name}_zero_point", "int32", size, _zero_words(zero, format)))
    return found


def _targets(modules: Collection[str]) -> list[str]:
    """By name, but with one pattern for all of a layer's experts."""
    expert = re.compile(r"(?<=experts\\\.)\d+")
    patterns = (expert.subn(r"\\d+", re.escape(name)) for name in modules)
    pairs = zip(modules, patterns, strict=True)
    return list(dict.fromkeys(f"re:{regex}$" if found else name for name, (regex, found) in pairs))


def _group(format: WeightFormat, modules: Mapping[str, int]) -> Config:
    numbers = {
        "num_bits": format.bits,
        "type": "float" if format.element.startswith("fp") else "int",
        "symmetric": not format.zero_point,
    }
    size, layout = format.group_size, f"{numbers['type']}-quantized"
    weights: Config = {"strategy": "group" if size else "channel", "group_size": size}
    inputs = numbers | {"strategy": "token", "dynamic": True} if format.activations else None
    if format.element == "fp4":
        layout = f"{format.name}-pack-quantized"
        weights["scale_dtype"] = f"torch.{format.scale_storage}"
        if format.has_global_scale:
            weights["strategy"] = "tensor_group"
    elif format.element == "fp8" and size:
        weights = {"strategy": "block", "block_structure": [format.block_rows, size]}
        # vLLM's block kernels round the activations too, which the library does in whole groups.
        if not any(columns % size for columns in modules.values()):
            inputs = numbers | {"strategy": "group", "group_size": size, "dynamic": True}
    return {
        "targets": _targets(modules),
        "weights": numbers | weights | {"dynamic": False},
        "input_activations": inputs,
        "format": "pack-quantized" if is_packed_in_words(format) else layout,
    }


def _global_scale(name: str, by_row: Stream) -> Stream:
    """One for the matrix, which divides."""

    def reciprocal() -> Iterator[Array]:
        (distinct,) = np.unique(np.concatenate(list(by_row.blocks)))
        yield np.array([1 / distinct], np.float32)

    return Stream(f"{name}_global_scale", "float32", (1,), reciprocal())


def _block_scales(scales: Stream, format: WeightFormat, columns: int) -> Stream:
    """Each once. An engine repeats them for every row, and within a row with a partial block."""
    rows, groups = scales.shape
    step = (format.group_size or columns) // (columns // groups)

    def blocks() -> Iterator[Array]:
        lines = (line for block in scales.blocks for line in block[:, ::step])
        for number, line in enumerate(lines):
            if number % format.block_rows == 0:
                yield (first := line)
            elif line.tobytes() != first.tobytes():
                raise ShardwrightError(
                    f"{scales.name.rpartition('.')[0]} fuses matrices that do not fill whole "
                    "blocks, so fp8-block cannot be exported. Use quantize=fp8, or build an engine."
                )

    shape = (-(-rows // format.block_rows), format.num_groups(columns))
    return replace(scales, shape=shape, blocks=blocks())


def _offset_binary(packed: Array, format: WeightFormat) -> Array:
    """compressed-tensors adds half the range to each value, as our int4 already does."""
    return packed.view(np.uint8) ^ 0x80 if format.element == "int8" else packed


def _zero_words(zeros: Stream, format: WeightFormat) -> Iterator[Array]:
    """They are packed along the rows."""
    by_group = np.concatenate([to_float32(block).astype(np.int8) for block in zeros.blocks]).T
    yield _offset_binary(pack(format, np.ascontiguousarray(by_group)), format).view(np.int32).T
