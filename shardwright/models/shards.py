"""What a rank's files hold. The planner, the sharder and the backends all read it from here."""

import math
from dataclasses import dataclass
from itertools import groupby

from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.models import tensors
from shardwright.models.layout import RankLayout
from shardwright.models.tensors import Tensor
from shardwright.quantization.scheme import Scheme
from shardwright.system.errors import ShardwrightError

_FUSED = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "up"}
_ROW_PARALLEL = ("out", "down")


@dataclass(frozen=True)
class Slice:
    tensor: Tensor
    rows: range
    columns: range
    """range(1) for a vector."""


@dataclass(frozen=True)
class Shard:
    """One tensor of a rank's file: slices of canonical tensors, stacked by rows."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    slices: tuple[Slice, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def rank_parts(layout: RankLayout, scheme: Scheme) -> dict[str, list[Shard]]:
    spec = layout.spec
    owned = [tensor for layer in layout.layers for tensor in tensors.layer_tensors(spec, layer)]
    if layout.first:
        owned = tensors.embedding_tensors(spec) + owned
    if layout.last:
        owned += tensors.head_tensors(spec)
    kept = (tensor for tensor in owned if _is_stored(tensor, layout, scheme))
    return {
        part: _shards(list(members), layout, scheme)
        for part, members in groupby(kept, lambda tensor: tensor.part)
    }


def part_file(part: str) -> str:
    return f"{part}.safetensors"


def stacked_with(tensor: Tensor) -> tuple[str, str]:
    """The part and the name of the shard that holds a tensor. Those in one share a format."""
    return tensor.part, f"{_FUSED.get(tensor.module, tensor.module)}.{tensor.kind}"


def _is_stored(tensor: Tensor, layout: RankLayout, scheme: Scheme) -> bool:
    if tensor.module == "logits":  # else the embedding serves as the head
        return scheme.head or not (layout.spec.tied and layout.first)
    return layout.is_tp_rank0 or not (tensor.kind == "bias" and tensor.module in _ROW_PARALLEL)


def _shards(members: list[Tensor], layout: RankLayout, scheme: Scheme) -> list[Shard]:
    stacks: dict[str, list[Slice]] = {}
    for tensor in members:
        rows, columns, *_ = [*map(layout.span, tensor.axes), range(1)]
        stacks.setdefault(stacked_with(tensor)[1], []).append(Slice(tensor, rows, columns))
    return [
        shard
        for name, slices in stacks.items()
        for shard in stack(name, tuple(slices), layout.spec.dtype, scheme)
    ]


def stack(name: str, slices: tuple[Slice, ...], dtype: str, scheme: Scheme) -> list[Shard]:
    """One shard, or for a quantized matrix its values, its scales and any zero points."""
    tensor, columns = slices[0].tensor, slices[0].columns
    rows = sum(len(piece.rows) for piece in slices)
    if not scheme.applies_to(tensor):
        return [Shard(name, dtype, (rows, len(columns))[: len(tensor.axes)], slices)]
    group = scheme.group_within(columns)
    if group % scheme.values_per_byte:
        raise ShardwrightError(
            f"{scheme.format} packs two columns in a byte, but this layout cuts {tensor.name} "
            "at an odd column. Choose another parallel.tp or int8."
        )
    return [
        Shard(name, scheme.storage, (rows, len(columns) // scheme.values_per_byte), slices),
        *(
            Shard(name.removesuffix("weight") + kind, dtype, (rows, len(columns) // group), slices)
            for kind in ("scale", "zero")[: 1 + scheme.zero_points]
        ),
    ]
