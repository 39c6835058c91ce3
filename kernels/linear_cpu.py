"""Linear layers on a CPU: PyTorch's fastest operators for short steps, in the layouts they like."""

from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import linear as plain
from shardwright.kernels.operands import Linear

_TILE = 96  # outputs whose sums stay in the processor's registers
_BYTE_TRAILER = torch.tensor([1.0, -128.0]).view(torch.uint8)  # a row's scale and offset
_BYTE_BAG = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
_SHORT = 6  # tokens. Past that, widening the weight once for all of them is faster
_SHORT_INT4 = 16


def bind(layer: Linear[Tensor]) -> plain.Bound:
    return _Bound(layer)


class _Bound:
    """The weight is laid out anew on its second use. Streamed layers have only one."""

    def __init__(self, layer: Linear[Tensor]) -> None:
        self._layer, self._uses = layer, 0
        self._multiply: plain.Multiply = _as_stored

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        self._uses += 1
        if self._uses == 2:
            self._arrange()
        return plain.linear(x, residual, self._layer, self._multiply)

    def _arrange(self) -> None:
        weight, scale = self._layer.weight, self._layer.scale
        if self._layer.zero is not None:
            return
        if scale is None or (weight.dtype == torch.int8 and scale.shape[1] == 1):
            self._multiply = _Tiles(weight, scale)
            self._layer = replace(self._layer, weight=weight.new_empty(0))  # frees the stored one
        elif _Int4.takes(weight, scale):
            self._multiply = _Int4(weight, scale)


def _as_stored(x: Tensor, layer: Linear[Tensor]) -> Tensor:
    if layer.scale is None and (len(x) <= _SHORT or x.dtype == torch.float32):
        return F.linear(x, layer.weight)
    return plain.matmul(x, layer)


class _Tiles:
    """A float or int8 weight as [tiles, K, _TILE].

    A token's product with a tile is a weighted sum of the tile's rows. That is what an embedding
    bag computes, and its kernels, unlike those for a matrix times a vector, keep up with memory.
    """

    def __init__(self, weight: Tensor, scale: Tensor | None) -> None:
        self._outputs, columns = weight.shape
        self._scale = None if scale is None else scale.float().flatten()
        self._tiles = tiles = weight.new_zeros(
            -(-len(weight) // _TILE), columns, _TILE + len(_BYTE_TRAILER) * (scale is not None)
        )
        for tile, rows in zip(tiles, weight.split(_TILE), strict=True):
            tile[:, : len(rows)] = rows.T
        if scale is not None:
            self._tiles = tiles.view(torch.uint8).bitwise_xor_(128)
            self._tiles[..., _TILE:] = _BYTE_TRAILER
        self._factors = torch.empty(
            tiles.shape[:2], dtype=weight.dtype if scale is None else torch.float32
        )
        # Positional operands, made once: a call takes microseconds, and each keyword adds some.
        rows, bags = self._tiles.flatten(0, 1), _bags(*tiles.shape[:2])
        self._operands = rows, *bags, False, 0, False, self._factors.view(-1)

    def __call__(self, x: Tensor, layer: Linear[Tensor]) -> Tensor:
        x = plain.as_multiplied(x, layer)
        if x.shape[0] == 1:
            y = self._one(x)
        else:
            y = torch.cat([self._one(token) for token in x]) if len(x) <= _SHORT else self._many(x)
        if y.shape[1] > self._outputs:
            y = y[:, : self._outputs].contiguous()
        return y if self._scale is None else y.mul_(self._scale)

    def _one(self, x: Tensor) -> Tensor:
        self._factors.copy_(x)
        if self._scale is None:
            return torch._embedding_bag_forward_only(*self._operands, True)[0].view(1, -1)
        sums: Tensor = _BYTE_BAG(*self._operands, None, True)
        return sums.view(1, -1)

    def _many(self, x: Tensor) -> Tensor:
        count, columns = self._factors.shape
        x, step = x.float(), max(1, plain.WIDENED_VALUES // (columns * _TILE))
        product = x.new_empty(len(x), count * _TILE)
        for tiles, own in zip(self._tiles.split(step), product.split(step * _TILE, 1), strict=True):
            widened = x.new_empty(columns, len(tiles), _TILE)
            widened.copy_(tiles[..., :_TILE].transpose(0, 1))
            torch.mm(x, widened.flatten(1), out=own)
        return product if self._scale is None else product.sub_(x.sum(1, keepdim=True), alpha=128)


@cache
def _bags(count: int, size: int) -> tuple[Tensor, Tensor]:
    """The indices and offsets that put consecutive rows into equal bags."""
    bounds = torch.arange(count + 1, dtype=torch.int32) * size
    return torch.arange(count * size, dtype=torch.int32), bounds


class _Int4:
    """The kernel's own layout, beside the stored one that long steps widen."""

    @staticmethod
    def takes(weight: Tensor, scale: Tensor) -> bool:
        """The kernel is vectorised for bfloat16 alone."""
        types = (weight.dtype, scale.dtype) == (torch.uint8, torch.bfloat16)
        return types and _group(weight, scale) in (32, 64, 128, 256) and len(weight) % 16 == 0

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        blocks = map(plain.nibbles, weight.split(512))
        packed = [torch._convert_weight_to_int4pack_for_cpu(block.int(), 1) for block in blocks]
        scales = torch.stack([scale.T, torch.zeros_like(scale.T)], -1)
        self._operands = torch.cat(packed), _group(weight, scale), scales

    def __call__(self, x: Tensor, layer: Linear[Tensor]) -> Tensor:
        if len(x) > _SHORT_INT4:
            return plain.matmul(x, layer)
        return torch._weight_int4pack_mm_for_cpu(x, *self._operands)


def _group(weight: Tensor, scale: Tensor) -> int:
    return 2 * weight.shape[1] // scale.shape[1]
