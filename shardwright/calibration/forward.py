"""The decoder's layers over whole windows, one step at a time and with any weights."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shardwright.checkpoints import loading, reading
from shardwright.checkpoints.convert import Checkpoint
from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import WeightFormat
from shardwright.kernels.linear import normalize
from shardwright.kernels.operands import Linear
from shardwright.kernels.suite import kernels_for
from shardwright.models import decoder
from shardwright.models.blocks import norm
from shardwright.models.layout import Parallel, rank_layouts
from shardwright.models.shards import rank_parts
from shardwright.models.tensors import EMBEDDING
from shardwright.models.tensors import Tensor as Canonical
from shardwright.planning.calibration import windows_at_once
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.quantization.scheme import Scheme
from shardwright.runtime.dense_attention import attend_windows

Weights = dict[str, Tensor]
"""A part in float32, by the names that it has in the file of an engine with one rank."""

_BLOCK_VALUES = 1 << 23


class Forward:
    def __init__(self, checkpoint: Checkpoint, windows: Tensor, device: torch.device) -> None:
        self.spec = spec = checkpoint.spec
        (self._layout,) = rank_layouts(spec, Parallel())
        self.parts = rank_parts(self._layout, Scheme())
        self._checkpoint, self._device, self._kernels = checkpoint, device, kernels_for(device)
        self._dtype = getattr(torch, spec.dtype) if device.type == "cuda" else torch.float32
        self._element: Dtype = spec.dtype if device.type == "cuda" else "float32"
        self._length = windows.shape[1]
        self._chunks = windows.to(device).split(windows_at_once(self._length, device.type))

    def load(self, part: str, finished: QuantizedCheckpoint | None = None) -> Weights:
        """The source's weights, or those that the engine will have."""
        weights = {}
        for shard in self.parts[part]:
            if shard.slices[0].tensor.axes[0] != "vocab":
                blocks = [b for piece in shard.slices for b in self.blocks(piece.tensor, finished)]
                weights[shard.name] = torch.cat(blocks).view(shard.shape)
        return weights

    def blocks(
        self, tensor: Canonical, finished: QuantizedCheckpoint | None = None
    ) -> Iterator[Tensor]:
        view = finished.view(tensor) if finished else self._checkpoint.views[tensor.name]
        for rows in reading.row_blocks(range(view.shape[0]), reading.width_of(view), _BLOCK_VALUES):
            if finished and view.scales:
                yield torch.from_numpy(finished.dequantized(tensor, rows)).to(self._device)
            else:
                yield loading.load(view, rows, self._device)

    def embed(self) -> Iterator[Tensor]:
        part, table = self.load(EMBEDDING), self._checkpoint.views[f"{EMBEDDING}.tokens.weight"]
        for chunk in self._chunks:
            places, rows = (
                torch.arange(self._length, device=self._device).repeat(len(chunk)),
                loading.look_up(table, chunk.flatten()),
            )
            yield decoder.positioned(self.spec, part, rows, places).to(self._dtype)

    def normed(self, weights: Weights, module: str, hidden: Tensor) -> Tensor:
        through = norm(self.spec, weights, module)
        assert through
        return normalize(hidden.float(), through).to(self._dtype)

    def inner(self, weights: Weights, layer: int, module: str, normed: Tensor) -> Tensor:
        """What `out` reads after `qkv`, or `down` after `up`."""
        if module == "up":
            spec = self.spec
            linear = replace(
                self._linear(weights, "up"), activation=spec.activation, gated=spec.gated
            )
            return self._kernels.bind(linear)(normed, None)
        norms = {name: value.to(self._dtype) for name, value in weights.items() if "_norm" in name}
        attention = decoder.attention_of(self._layout, layer, norms)
        qkv = self.project(weights, "qkv", normed, None)
        return attend_windows(qkv, attention, self._length)

    def project(self, weights: Weights, module: str, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._kernels.bind(self._linear(weights, module))(x, residual)

    def _linear(self, weights: Weights, module: str) -> Linear[Tensor]:
        bias = weights.get(f"{module}.bias")
        weight = weights[f"{module}.weight"].to(self._dtype)
        return Linear(
            weight, WeightFormat(self._element), bias=None if bias is None else bias.to(self._dtype)
        )
