"""The model's own sublayers, run over whole windows, with hooks on the linear layers."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardwright.checkpoints import loading, reading
from shardwright.checkpoints.convert import Checkpoint
from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import WeightFormat
from shardwright.kernels import experts
from shardwright.kernels.linear import normalize
from shardwright.kernels.operands import Linear, Norm, RoutedExperts
from shardwright.kernels.suite import kernels_for
from shardwright.models import decoder
from shardwright.models.experts import EXPERT_DOWN, EXPERT_UP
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

FloatWeights = dict[str, Tensor]
"""A part in float32, by the names that it has in the file of an engine with one rank."""

_BLOCK_VALUES = 1 << 23
_SAMPLED_ROWS = 256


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
        """The source's weights, or those that the engine will have. No token table, no experts."""
        weights = {}
        for shard in self.parts[part]:
            tensors = [piece.tensor for piece in shard.slices]
            if shard.name != "tokens.weight" and not tensors[0].experts:
                weights[shard.name] = self._join(tensors, 0, finished)
        return weights

    def load_expert(
        self, part: str, expert: int, finished: QuantizedCheckpoint | None = None
    ) -> FloatWeights:
        return {
            shard.name: self._join([piece.tensor for piece in shard.slices], expert, finished)
            for shard in self.parts[part]
            if shard.slices[0].tensor.experts
        }

    def sample_experts(self, part: str) -> Tensor:
        """Evenly spaced rows of all experts' gate and up, to stand for them in smoothing."""
        (shard,) = (shard for shard in self.parts[part] if shard.name == f"{EXPERT_UP}.weight")
        rows = []
        for piece in shard.slices:
            total = piece.tensor.shape[0]
            numbers = torch.arange(0, total, math.ceil(total / _SAMPLED_ROWS))
            rows.append(loading.look_up(self._checkpoint.views[piece.tensor.name], numbers))
        return torch.cat(rows).to(self._device)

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
        # The experts are bound as empty matrices: whoever calls `run` supplies their outputs.
        absent = {f"{name}.weight": torch.empty(0, 0) for name in (EXPERT_UP, EXPERT_DOWN)}
        context = LayerContext[Tensor](layer, UNSPLIT, self._as_run(absent | weights), ops)
        return HookedSublayer(Sublayer(spec, spec.sublayers[index], context, False), ops)

    def _as_run(self, weights: FloatWeights) -> Weights[Tensor]:
        dtypes: dict[str, Dtype] = {
            name: "float32" if name in self._kept_float32 else self._dtype for name in weights
        }
        return Weights(
            {name: value.to(getattr(torch, dtypes[name])) for name, value in weights.items()},
            {name: WeightFormat(dtype) for name, dtype in dtypes.items()},
        )

    def _join(
        self, tensors: Sequence[TensorSpec], expert: int, finished: QuantizedCheckpoint | None
    ) -> Tensor:
        """The tensors stacked by rows. Of those that have experts, only one expert's rows."""
        blocks = [block for one in tensors for block in self._blocks(one, expert, finished)]
        return torch.cat(blocks).view(-1, *tensors[0].shape[1:])

    def _blocks(
        self, tensor: TensorSpec, expert: int, finished: QuantizedCheckpoint | None
    ) -> Iterator[Tensor]:
        view = finished.view(tensor) if finished else self._checkpoint.views[tensor.name]
        own = tensor.expert_rows(expert)
        for rows in reading.row_blocks(own, reading.width_of(view), _BLOCK_VALUES):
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
        self.experts = ops.routed_experts

    def inputs(self, x: Tensor, last: str) -> dict[str, Tensor]:
        """What each linear layer up to `last` reads, after any norm."""
        self._ops.inputs, self._ops.stop_at = {}, last
        with contextlib.suppress(_Stop):
            self._sublayer.body(x, None, None)
        inputs, self._ops.inputs = self._ops.inputs, {}
        return inputs

    def output(self, inner: Tensor) -> Tensor:
        """The body's output, from what its last linear layer reads. Not for one with experts."""
        return self._ops.multiply(self._sublayer.spec.body.output_linear, inner)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the experts read, and each token's experts and weights."""
        op = self.experts
        assert op
        assert op.up.norm
        return normalize(x, op.up.norm), *experts.route(experts.router_logits(x, op), op)

    def run(self, x: Tensor, expert_sums: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """The body's output and each linear layer's input, given any experts' weighted sum."""
        ops = self._ops
        ops.inputs, ops.stop_at, ops.expert_sums = {}, None, expert_sums
        output = self._sublayer.body(x, None, None)
        inputs, ops.inputs, ops.expert_sums = ops.inputs, {}, None
        return output, inputs


class _Stop(Exception):
    pass


class _HookedOps:
    """The operations of one rank. They record each linear layer's input, and stop at one."""

    def __init__(self, device: torch.device, length: int) -> None:
        self._kernels, self._length = kernels_for(device), length
        self._linears: dict[str, Linear[Tensor]] = {}
        self.inputs: dict[str, Tensor] = {}
        self.stop_at: str | None = None
        self.routed_experts: RoutedExperts[Tensor] | None = None
        self.expert_sums: Tensor | None = None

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

    def experts(self, op: RoutedExperts[Tensor]) -> experts.BoundExperts:
        self.routed_experts = op

        def run(x: Tensor, shared: Tensor | None, residual: Tensor | None) -> Tensor:
            assert op.up.norm
            assert self.expert_sums is not None
            self.inputs[EXPERT_UP] = normalize(x, op.up.norm)
            y = experts.add_shared(self.expert_sums, shared, experts.router_logits(x, op), op)
            return (y if residual is None else y + residual).to(x.dtype)

        return run

    def scale(self, x: Tensor, factor: Tensor | float) -> Tensor:
        return x * factor

    def normalize(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return normalize(x, norm)

    def add_norm(self, x: Tensor, norm: Norm[Tensor] | None, residual: Tensor) -> Tensor:
        return self._kernels.add_norm(x, norm, residual)

    def all_reduce(self, partial: Tensor) -> Tensor:
        return partial
