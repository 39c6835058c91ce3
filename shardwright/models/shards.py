"""What a rank's files hold. The planner, the sharder and the backends all read it from here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from shardwright.formats.dtypes import ITEM_BYTES, Dtype
from shardwright.formats.weights import WeightFormat
from shardwright.models.layout import RankLayout
from shardwright.models.ops import T, Weights
from shardwright.models.scheme import Scheme
from shardwright.models.tensors import EMBEDDING, HEAD, Slice, layer_part
from shardwright.system.errors import ShardwrightError

Holds = Literal["values", "scale", "zero", "global_scale", "input_order"]


@dataclass(frozen=True)
class Shard:
    """One tensor of a rank's file: slices of canonical tensors, stacked by rows."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    slices: tuple[Slice, ...]
    format: WeightFormat
    """Of the slices. Their groups may be smaller than the whole matrix's."""
    holds: Holds = "values"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@lru_cache(16)  # the planner asks for each rank's many times
def rank_parts(layout: RankLayout, scheme: Scheme) -> Mapping[str, Sequence[Shard]]:
    spec, tp = layout.spec, layout.tp
    parts = {EMBEDDING: spec.embedding_slices(tp)} if layout.first else {}
    parts |= {layer_part(layer): spec.layer_slices(layer, tp) for layer in layout.layers}
    if layout.last:
        parts[HEAD] = spec.head_slices(tp)
        if spec.tied and layout.first and not scheme.quantizes_head:
            parts[HEAD] = [piece for piece in parts[HEAD] if piece.tensor.role != "head"]
    return {part: fuse(slices, spec.dtype, scheme) for part, slices in parts.items()}


def weight_bytes(layout: RankLayout, scheme: Scheme) -> dict[str, int]:
    """By part."""
    parts = rank_parts(layout, scheme)
    return {part: sum(shard.nbytes for shard in shards) for part, shards in parts.items()}


def part_file(part: str) -> str:
    return f"{part}.safetensors"


def weights_of(shards: Iterable[Shard], tensors: Mapping[str, T]) -> Weights[T]:
    """A part's tensors, with the formats that its shards have."""
    return Weights(tensors, {shard.name: shard.format for shard in shards})


def fuse(slices: Iterable[Slice], dtype: Dtype, scheme: Scheme) -> list[Shard]:
    """The shards of one part."""
    stacks: dict[str, list[Slice]] = {}
    for piece in slices:
        stacks.setdefault(f"{piece.tensor.fused}.{piece.tensor.kind}", []).append(piece)
    return [shard for name, own in stacks.items() for shard in stack(name, own, dtype, scheme)]


def stack(name: str, slices: Sequence[Slice], dtype: Dtype, scheme: Scheme) -> list[Shard]:
    """One shard, or for a quantized matrix its values, its scales and what else its format has."""
    tensor, columns, own = slices[0].tensor, slices[0].columns, tuple(slices)
    rows = sum(piece.num_rows for piece in slices)
    whole = scheme.format_of(tensor)
    if whole is None:
        if tensor.float32:
            dtype = "float32"
        shape = (rows,) if len(tensor.shape) == 1 else (rows, len(columns))
        return [Shard(name, dtype, shape, own, WeightFormat(dtype))]

    group, width = whole.layout_of(columns, tensor.shape[1])
    if group % whole.values_per_item:
        raise ShardwrightError(
            f"{whole.name} packs two columns in a byte, but this layout cuts {tensor.name} "
            "at an odd column. Choose another parallel.tp or int8."
        )
    format = replace(whole, group_size=None if group == width else group)
    module = name.removesuffix(".weight")
    shards = [Shard(name, format.storage, (rows, width // format.values_per_item), own, format)]

    def add(holds: Holds, dtype: str, shape: tuple[int, ...]) -> None:
        shards.append(Shard(f"{module}.{holds}", dtype, shape, own, format, holds))

    add("scale", format.scale_storage, (rows, width // group))
    if format.zero_point:
        add("zero", format.scale_storage, (rows, width // group))
    if format.has_global_scale:
        add("global_scale", "float32", (rows,))
    if format.act_order:
        add("input_order", "int32", (width,))
    return shards
