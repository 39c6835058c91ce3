"""A rank's KV cache: one pool of memory, and each layer's view of it."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwright.kernels.attention import LayerCache
from shardwright.kernels.operands import PAGE
from shardwright.models.caches import KVCacheSpec
from shardwright.models.layout import RankLayout
from shardwright.runtime.cache_config import CacheConfig


class KVCache:
    """The groups' views overlap: a block belongs to one group at a time."""

    def __init__(self, config: CacheConfig, layout: RankLayout, device: torch.device) -> None:
        self._config, self._device = config, device
        self._groups = config.layers_by_group(layout)
        self.layers: dict[int, LayerCache] = {}

    def allocate(self, pages: int) -> None:
        """Replace the cache by an empty one of this size."""
        self.layers = {}
        num_blocks = pages * len(self._groups)
        dtype = getattr(torch, self._config.dtype)
        kv = self._views(num_blocks, dtype, width=lambda layer: layer.head_dim)
        scales = {}
        if self._config.quantized:
            views = self._views(num_blocks, torch.float32, width=lambda layer: 1)
            scales = {index: view[..., 0] for index, view in views.items()}
        self.layers = {
            index: LayerCache(kv[index], scales.get(index), group)
            for group, layers in enumerate(self._groups)
            for index in layers
        }

    def _views(
        self, num_blocks: int, dtype: torch.dtype, width: Callable[[KVCacheSpec], int]
    ) -> dict[int, Tensor]:
        """By layer, [2, KV heads, blocks, PAGE, width] of one new tensor."""
        widths = {width(layer) for layers in self._groups for layer in layers.values()}
        token = max(
            sum(layer.vectors * width(layer) for layer in layers.values())
            for layers in self._groups
        )
        # With one width, each head's blocks lie side by side, and a CPU can read a run of them in
        # place. Heads of unlike widths can only overlap if each whole block is contiguous.
        head_major = len(widths) == 1
        memory = torch.empty(num_blocks * PAGE * token, dtype=dtype, device=self._device)
        views = {}
        for layers in self._groups:
            offset = 0
            for index, layer in layers.items():
                head = PAGE * width(layer)
                head_stride = head * num_blocks if head_major else head
                block_stride = head if head_major else PAGE * token
                views[index] = memory.as_strided(
                    (2, layer.kv_heads, num_blocks, PAGE, width(layer)),
                    (layer.kv_heads * head_stride, head_stride, block_stride, width(layer), 1),
                    offset,
                )
                offset += layer.vectors * head_stride
        return views
