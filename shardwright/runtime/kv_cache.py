"""A rank's KV cache and recurrent states: one pool of memory for each, and each layer's view."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from shardwright.kernels.attention import LayerCache
from shardwright.kernels.delta_rule import LayerState
from shardwright.kernels.operands import PAGE
from shardwright.models.caches import PagedCacheSpec, StateSpec, TokenShape
from shardwright.models.layout import RankLayout
from shardwright.runtime.cache_config import CacheConfig


class KVCache:
    """The groups' views overlap: a block belongs to one group at a time."""

    def __init__(self, config: CacheConfig, layout: RankLayout, device: torch.device) -> None:
        self._config, self._device = config, device
        self._groups = config.layers_by_group(layout)
        self._state_specs = layout.states()
        self._states = torch.empty(0)
        self.layers: dict[int, LayerCache | LayerState] = {}

    def allocate(self, pages: int) -> None:
        """Replace the cache by an empty one of this size."""
        self.layers = {}
        self._states = torch.empty(0)
        num_blocks = pages * len(self._groups)
        dtype = getattr(torch, self._config.dtype)
        kv = self._views(num_blocks, dtype, shape=lambda layer: layer.shape)
        scales = {}
        if self._config.quantized:
            views = self._views(num_blocks, torch.float32, shape=lambda layer: layer.scales_shape)
            scales = {index: view[..., 0] for index, view in views.items()}
        slots = self._config.state_slots(pages)
        self._states, states = new_states(self._state_specs, slots, self._device)
        self.layers.update(states)
        for group, layers in enumerate(self._groups):
            for index in layers:
                self.layers[index] = LayerCache(kv[index], scales.get(index), group)

    def copy_states(self, copies: Iterable[tuple[int, int]]) -> None:
        """From slot to slot, in order."""
        for source, destination in copies:
            self._states[destination].copy_(self._states[source])

    def _views(
        self, num_blocks: int, dtype: torch.dtype, shape: Callable[[PagedCacheSpec], TokenShape]
    ) -> dict[int, Tensor]:
        """By layer, [planes, heads, blocks, PAGE, width] of one new tensor."""
        groups = [{index: shape(one) for index, one in layers.items()} for layers in self._groups]
        widths = {width for shapes in groups for _, _, width in shapes.values()}
        token = max(sum(map(math.prod, shapes.values())) for shapes in groups)
        # With one width, each head's blocks lie side by side, and a CPU can read a run of them in
        # place. Heads of unlike widths can only overlap if each whole block is contiguous.
        head_major = len(widths) == 1
        memory = torch.empty(num_blocks * PAGE * token, dtype=dtype, device=self._device)
        views = {}
        for shapes in groups:
            offset = 0
            for index, (planes, heads, width) in shapes.items():
                head = PAGE * width
                head_stride = head * num_blocks if head_major else head
                block_stride = head if head_major else PAGE * token
                views[index] = memory.as_strided(
                    (planes, heads, num_blocks, PAGE, width),
                    (heads * head_stride, head_stride, block_stride, width, 1),
                    offset,
                )
                offset += planes * heads * head_stride
        return views


def new_states(
    specs: Mapping[int, StateSpec], slots: int, device: torch.device
) -> tuple[Tensor, dict[int, LayerState]]:
    """[slots, the values of all layers], so that a snapshot is one copy, and its views by layer."""
    values = sum(spec.values for spec in specs.values())
    memory = torch.empty(slots, values, dtype=torch.float32, device=device)
    layers, start = {}, 0
    for index, spec in specs.items():
        matrices, conv_inputs = memory.narrow(1, start, spec.values).tensor_split(
            [math.prod(spec.matrices)], dim=1
        )
        layers[index] = LayerState(
            matrices.view(slots, *spec.matrices), conv_inputs.view(slots, *spec.conv_inputs)
        )
        start += spec.values
    return memory, layers
