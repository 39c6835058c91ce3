"""Linear layers on a CPU: PyTorch's fastest operators for short steps, in the layouts they like."""

import math
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import linear as plain
from shardwright.kernels import registry
from shardwright.kernels.footprints import CPU_TILE, CPU_WIDENED_VALUES
from shardwright.kernels.operands import Linear

_BYTE_TRAILER = torch.tensor([1.0, -128.0]).view(torch.uint8)  # a row's scale and offset
_SHORT = 6  # tokens. Past that, dequantizing the weight once for all of them is faster
_SHORT_INT4 = 16


def bind(layer: Linear[Tensor]) -> plain.Bound:
    return _RepackedOnReuse(layer)


def bind_as_stored(layer: Linear[Tensor]) -> plain.Bound:
    return partial(plain.linear, layer=layer, multiply=multiply_as_stored)


def bind_embedding_bag(layer: Linear[Tensor]) -> plain.Bound:
    without_weight = replace(layer, weight=layer.weight.new_empty(0))  # frees the stored one
    return partial(plain.linear, layer=without_weight, multiply=_EmbeddingBag(layer))


def bind_int4pack(layer: Linear[Tensor]) -> plain.Bound:
    assert layer.scale is not None
    group_size = layer.gemm.group_size
    blocks = map(plain.unpack_int4, layer.weight.split(512))
    packed = torch.cat([torch._convert_weight_to_int4pack_for_cpu(b.int(), 1) for b in blocks])
    scales_and_offsets = torch.stack([layer.scale.T, torch.zeros_like(layer.scale.T)], -1)

    def multiply(x: Tensor, layer: Linear[Tensor]) -> Tensor:
        if len(x) > _SHORT_INT4:
            return plain.matmul(x, layer)
        return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, scales_and_offsets)

    return partial(plain.linear, layer=layer, multiply=multiply)


class _RepackedOnReuse:
    """Repacking pays from a layer's second use on. A layer that is streamed has only one."""

    def __init__(self, layer: Linear[Tensor]) -> None:
        self._stored: Linear[Tensor] | None = layer
        self._run = bind_as_stored(layer)
        self._used = False

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self._used and self._stored is not None:
            kernel = registry.linear_kernels(self._stored.gemm, capability=None, tokens=1)[0]
            self._run = registry.load(kernel.bind)(self._stored)
            self._stored = None
        self._used = True
        return self._run(x, residual)


def multiply_as_stored(x: Tensor, layer: Linear[Tensor]) -> Tensor:
    if not layer.format.is_quantized and (len(x) <= _SHORT or x.dtype == torch.float32):
        return F.linear(x, layer.weight)
    return plain.matmul(x, layer)


class _EmbeddingBag:
    """A float or int8 weight as [tiles, K, CPU_TILE].

    A token's product with a tile is a weighted sum of the tile's rows. That is what an embedding
    bag computes, and its kernels, unlike those for a matrix times a vector, keep up with memory.
    """

    def __init__(self, layer: Linear[Tensor]) -> None:
        weight = layer.weight
        self._outputs, columns = weight.shape
        self._is_int8 = layer.format.element == "int8"
        self._scale = None if layer.scale is None else layer.scale.float().flatten()
        count = math.ceil(len(weight) / CPU_TILE)
        width = CPU_TILE + len(_BYTE_TRAILER) if self._is_int8 else CPU_TILE
        self._tiles = weight.new_zeros(count, columns, width)
        for tile, rows in zip(self._tiles, weight.split(CPU_TILE), strict=True):
            tile[:, : len(rows)] = rows.T
        if self._is_int8:
            self._tiles = self._tiles.view(torch.uint8).bitwise_xor_(128)
            self._tiles[..., CPU_TILE:] = _BYTE_TRAILER
            self._byte_bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
        factor_dtype = torch.float32 if self._is_int8 else weight.dtype
        self._factors = torch.empty(count, columns, dtype=factor_dtype)
        # Positional operands, made once: a call takes microseconds, and each keyword adds some.
        table = self._tiles.flatten(0, 1)
        self._operands = table, *_bags(count, columns), False, 0, False, self._factors.view(-1)

    def __call__(self, x: Tensor, layer: Linear[Tensor]) -> Tensor:
        x = plain.as_multiplied(x, layer)
        if x.shape[0] == 1:
            y = self._one_token(x)
        elif len(x) <= _SHORT:
            y = torch.cat([self._one_token(token) for token in x])
        else:
            y = self._many_tokens(x)
        if y.shape[1] > self._outputs:
            y = y[:, : self._outputs].contiguous()
        return y if self._scale is None else y.mul_(self._scale)

    def _one_token(self, x: Tensor) -> Tensor:
        self._factors.copy_(x)
        if not self._is_int8:
            return torch._embedding_bag_forward_only(*self._operands, True)[0].view(1, -1)
        sums: Tensor = self._byte_bag(*self._operands, None, True)
        return sums.view(1, -1)

    def _many_tokens(self, x: Tensor) -> Tensor:
        count, columns = self._factors.shape
        x = x.float()
        step = max(1, CPU_WIDENED_VALUES // (columns * CPU_TILE))
        product = x.new_empty(len(x), count * CPU_TILE)
        parts = product.split(step * CPU_TILE, 1)
        for tiles, part in zip(self._tiles.split(step), parts, strict=True):
            widened = x.new_empty(columns, len(tiles), CPU_TILE)
            widened.copy_(tiles[..., :CPU_TILE].transpose(0, 1))
            torch.mm(x, widened.flatten(1), out=part)
        if self._is_int8:  # the tiles hold each value plus 128
            product.sub_(x.sum(1, keepdim=True), alpha=128)
        return product


@cache
def _bags(count: int, size: int) -> tuple[Tensor, Tensor]:
    """The indices and offsets that put consecutive rows into equal bags."""
    bounds = torch.arange(count + 1, dtype=torch.int32) * size
    return torch.arange(count * size, dtype=torch.int32), bounds
