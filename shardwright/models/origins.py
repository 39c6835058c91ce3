"""Where a checkpoint keeps a canonical module, and in which arrangement."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardwright.models.attention import Attention


@dataclass(frozen=True)
class Rows:
    """Rows picked from a stored tensor of `total` rows, as a strided view of their numbers."""

    total: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    module: str
    """The checkpoint's name for the module, less any `model.` prefix.

    {} is the layer, and a second {} the expert.
    """
    rows: Rows | None = None
    transposed: bool = False
    """It is stored as [inputs, outputs]."""
    norm_head: bool = False
    """Each row is used divided by its length."""
    bare: bool = False
    """It is a parameter of its parent module, named with no `.weight`."""
    depthwise: bool = False
    """It is a convolution's [channels, 1, taps], and is read as [channels, taps]."""
    stacked: bool = False
    """It holds all experts, along a leading axis. The other fields describe one of them."""

    def of_expert(self, expert: int) -> "Origin":
        return replace(self, module=self.module.format(expert))

    def name(self, kind: str) -> str:
        """Of the weight or the bias."""
        if not self.bare:
            return f"{self.module}.{kind}"
        return self.module if kind == "weight" else f"{self.module}_{kind}"


Layouts = Origin | str | tuple[Origin | str, ...]
"""A plain name stands for a module that is stored as it is. Of several layouts, the first is the
published one, and the last is that of transformers' class."""

Origins = Mapping[str, Layouts]
"""By canonical module."""


def fused(
    module: str, widths: Mapping[str, int], repeats: int = 1, transposed: bool = False
) -> dict[str, Origin]:
    """Modules stored as one, whose rows are `repeats` runs of each one's `widths` rows in turn."""
    period, start, origins = sum(widths.values()), 0, {}
    for name, width in widths.items():
        rows = Rows(period * repeats, start, (repeats, width), (period, 1))
        origins[name] = Origin(module, rows, transposed)
        start += width
    return origins


def qkv_widths(attention: Attention, repeats: int = 1) -> dict[str, int]:
    kv = attention.kv_heads * attention.head_dim // repeats
    return {"q": attention.heads * attention.head_dim // repeats, "k": kv, "v": kv}
