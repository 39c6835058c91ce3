"""The model's own sublayers, run over whole windows, with hooks on the linear layers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from shardwright.checkpoints import loading, reading
from shardwright.checkpoints.convert import Checkpoint
from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import WeightFormat
from shardwright.kernels.linear import normalize
from shardwright.kernels.operands import Linear, Norm, RoutedExperts
from shardwright.kernels.suite import kernels_for
from shardwright.models import decoder
from shardwright.models.layer import Sublayer
from shardwright.models.layout import rank_layouts
from shardwright.models.mixer_ops import MixerOp
from shardwright.models.ops import DenseBlock, LayerContext, Weights
from shardwright.models.parallel import UNSPLIT, Parallel
from shardwright.models.scheme import Scheme
from shardwright.models.shards import rank_parts
from shardwright.models.tensors import EMBEDDING, TensorSpec
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.quantization.settings import windows_at_once
from shardwright.runtime.dense_attention import mix_windows
from shardwright.system.errors import ShardwrightError

FloatWeights = dict[str, Tensor]
"""A part in float32, by the names that it has in the file of an engine with one rank."""

_BLOCK_VALUES = 1 << 23


class Forward:
    """The calibration windows in chunks, and the weights and layers that they go through."""

    def __init__(self, checkpoint: Checkpoint, windows: Tensor, device: torch.device) -> None:
        self._checkpoint, self._spec, self._device = checkpoint, checkpoint.spec, device
        (layout,) = rank_layouts(self._spec, Parallel())
        self.parts = rank_parts(layout, Scheme())
        self._dtype: Dtype = self._spec.dtype if device.type == "cuda" else "float32"
        shards = (shard for part in self.parts.values() for shard in part)
        self._kept_float32 = {shard.name for shard in shards if shard.slices[0].tensor.float32}
        self._length = windows.shape[1]
        self._chunks = windows.to(device).split(windows_at_once(self._length, device.type))

    def load(self, part: str, finished: QuantizedCheckpoint | None = None) -> FloatWeights:
        """The source's weights, or those that the engine will have, but for the token table."""
        weights = {}
        for shard in self.parts[part]:
            if shard.name != "tokens.weight":
                blocks = [b for piece in shard.slices for b in self._blocks(piece.tensor, finished)]
                weights[shard.name] = torch.cat(blocks).view(shard.shape)
        return weights

    def embed(self) -> Iterator[Tensor]:
        """The first layer's input, chunk by chunk."""
        part = self._as_run(self.load(EMBEDDING))
        table = self._checkpoint.views[f"{EMBEDDING}.tokens.weight"]
        for chunk in self._chunks:
            positions = torch.arange(self._length, device=self._device).repeat(len(chunk))
            rows = loading.look_up(table, chunk.flatten()).to(getattr(torch, self._dtype))
            yield decoder.first_layer_input(self._spec, part, rows, positions)

    def sublayer(self, weights: FloatWeights, layer: int, index: int) -> "HookedSublayer":
        """With the weights as they are now."""
        spec, ops = self._spec.layers[layer], _HookedOps(self._device, self._length)
        context = LayerContext[Tensor](layer, UNSPLIT, self._as_run(weights), ops)
        return HookedSublayer(Sublayer(spec, spec.sublayers[index], context, False), ops)

    def _as_run(self, weights: FloatWeights) -> Weights[Tensor]:
        dtypes: dict[str, Dtype] = {
            name: "float32" if name in self._kept_float32 else self._dtype for name in weights
        }
        return Weights(
            {name: value.to(getattr(torch, dtypes[name])) for name, value in weights.items()},
            {name: WeightFormat(dtype) for name, dtype in dtypes.items()},
        )

    def _blocks(self, tensor: TensorSpec, finished: QuantizedCheckpoint | None) -> Iterator[Tensor]:
        view = finished.view(tensor) if finished else self._checkpoint.views[tensor.name]
        for rows in reading.row_blocks(range(view.shape[0]), reading.width_of(view), _BLOCK_VALUES):
            if finished and view.scales:
                yield torch.from_numpy(finished.dequantized(tensor, rows)).to(self._device)
            else:
                yield loading.load(view, rows, self._device)


class HookedSublayer:
    """A sublayer that can be run up to any of its linear layers, and on from its last one."""

    def __init__(self, sublayer: Sublayer[Tensor], ops: "_HookedOps") -> None:
        self._sublayer, self._ops = sublayer, ops
        self.residual = sublayer.residual
        self.finish = sublayer.finish

    def inputs(self, x: Tensor, last: str) -> dict[str, Tensor]:
        """What each linear layer up to `last` reads, after any norm."""
        self._ops.inputs, self._ops.stop_at = {}, last
        with contextlib.suppress(_Stop):
            self._sublayer.body(x, None, None)
        inputs, self._ops.inputs = self._ops.inputs, {}
        return inputs

    def output(self, inner: Tensor) -> Tensor:
        """The body's output, from what its last linear layer reads."""
        return self._ops.multiply(self._sublayer.spec.body.output_linear, inner)


class _Stop(Exception):
    pass


class _HookedOps:
    """The operations of one rank. They record each linear layer's input, and stop at one."""

    def __init__(self, device: torch.device, length: int) -> None:
        self._kernels, self._length = kernels_for(device), length
        self._linears: dict[str, Linear[Tensor]] = {}
        self.inputs: dict[str, Tensor] = {}
        self.stop_at: str | None = None

    def multiply(self, module: str, x: Tensor) -> Tensor:
        # Bound for one use, so that no kernel lays the weights out anew.
        return self._kernels.bind(replace(self._linears[module], norm=None))(x, None)

    def dense(self, block: DenseBlock[Tensor]) -> Callable[[Tensor, Tensor | None], Tensor]:
        self._linears |= block.linears

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            for module, linear in block.linears.items():
                self.inputs[module] = x = normalize(x, linear.norm) if linear.norm else x
                if module == self.stop_at:
                    raise _Stop
                x = self.multiply(module, x)
            return x if residual is None else x + residual

        return run

    def mixer(self, op: MixerOp[Tensor]) -> Callable[..., Tensor]:
        return mix_windows(op, self._length)

    def experts(self, op: RoutedExperts[Tensor]) -> NoReturn:
        raise ShardwrightError("Experts cannot be calibrated yet. Use int4, int8 or fp8.")

    def scale(self, x: Tensor, factor: Tensor | float) -> Tensor:
        return x * factor

    def normalize(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return normalize(x, norm)

    def add_norm(self, x: Tensor, norm: Norm[Tensor] | None, residual: Tensor) -> Tensor:
        return self._kernels.add_norm(x, norm, residual)

    def all_reduce(self, partial: Tensor) -> Tensor:
        return partial
