"""A decoder that can save its activations, so that validation can check each layer on its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from shardwright.models.decoder import Decoder, Runner
from shardwright.models.layer import Layer, LayerSpec
from shardwright.models.layout import RankLayout
from shardwright.models.ops import DenseBlock, Ops
from shardwright.runtime import taps
from shardwright.runtime.step import Trace

Record = Callable[[str, Tensor], Tensor]
"""Keeps a tap's tensor, and returns it."""

_ON_EVERY_RANK = (taps.INPUT, taps.MIXED, taps.LOGITS)


class TracingDecoder(Decoder):
    """An eager step writes as it goes. A CUDA graph fills buffers, which are written after it."""

    def __init__(self, layout: RankLayout, runner: Runner, resident: bool) -> None:
        self._trace: Trace | None = None
        self._in_graph = False
        self._buffers: dict[tuple[int, str], Tensor] = {}
        super().__init__(layout, runner, resident)

    def begin_step(self, trace: Trace | None) -> None:
        self._trace, self._in_graph = trace, False

    def save_replayed(self) -> None:
        for (layer, tap), buffer in self._buffers.items():
            self._save(layer, tap, buffer)

    def run_layers(self, hidden: Tensor, metadata: Any) -> Tensor:
        self._in_graph = not metadata.spans  # a graph's step knows nothing of the host's
        hidden = super().run_layers(hidden, metadata)
        if self._layout.last:
            self._record(len(self._spec.layers), taps.INPUT, hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._record(len(self._spec.layers), taps.LOGITS, super().logits(hidden))

    def _run_layer(self, layer: int, hidden: Tensor, metadata: Any) -> Tensor:
        if (trace := self._trace) and trace.skips_other_layers and not _wants(trace, layer):
            return hidden
        return super()._run_layer(layer, self._record(layer, taps.INPUT, hidden), metadata)

    def _load_layer(self, layer: int, ops: Ops[Tensor] | None = None) -> Layer[Tensor]:
        def record(tap: str, tensor: Tensor) -> Tensor:
            return self._record(layer, tap, tensor)

        spec = self._spec.layers[layer]
        tapped = _TappedOps(ops or self._runner, spec, record, self._layout.tp.size > 1)
        bound = super()._load_layer(layer, cast(Ops[Tensor], tapped))
        if not spec.parallel_residual:
            mixer = bound.mixer
            bound.mixer = cast(Any, lambda *inputs: record(taps.MIXED, mixer(*inputs)))
        return bound

    def _record(self, layer: int, tap: str, tensor: Tensor) -> Tensor:
        if tap in _ON_EVERY_RANK and not self._layout.is_tp_rank0:
            return tensor
        if not self._in_graph:
            self._save(layer, tap, tensor)
        elif (layer, tap) in self._buffers:
            self._buffers[layer, tap][: len(tensor)].copy_(tensor)
        else:  # the largest graph is warmed up first, before any is captured
            self._buffers[layer, tap] = tensor.clone()
        return tensor

    def _save(self, layer: int, tap: str, tensor: Tensor) -> None:
        if (trace := self._trace) is None or not _wants(trace, layer):
            return
        if trace.layers is not None and (tap == taps.MIXED or tap in taps.PARTIALS):
            return
        if rows := trace.sampled if tap == taps.LOGITS else trace.rows:
            dtype = torch.float32 if tap == taps.LOGITS else getattr(torch, self._spec.dtype)
            kept = tensor[rows].to(dtype).cpu().contiguous()
            path = taps.tap_file(Path(trace.folder), layer, tap, self._layout.tp.rank)
            with path.open("ab") as file:
                file.write(kept.view(torch.uint8).numpy().data)


class _TappedOps:
    """A layer's operations, with a tap on each side of its mixer and on its partial sums."""

    def __init__(self, ops: Ops[Tensor], spec: LayerSpec, record: Record, is_split: bool) -> None:
        self._ops, self._spec, self._record = ops, spec, record
        self._has_partials = is_split and not spec.parallel_residual

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def dense(self, block: DenseBlock[Tensor]) -> Callable[[Tensor, Tensor | None], Tensor]:
        run, record, mixer = self._ops.dense(block), self._record, self._spec.mixer
        names = list(block.linears)
        first, last = names[0], names[-1]
        partial = None
        if self._has_partials:
            outputs = mixer.output_linear, self._spec.feed_forward.output_linear
            partial = dict(zip(outputs, taps.PARTIALS, strict=True)).get(last)

        def tapped(x: Tensor, residual: Tensor | None) -> Tensor:
            if first == mixer.output_linear:
                record(taps.HEADS, x)
            y = run(x, residual)
            if first in mixer.input_linears:
                record(taps.projection(last), y)
            if partial:
                record(partial, y[:, taps.partial_features(y.shape[1])])
            return y

        return tapped


def _wants(trace: Trace, layer: int) -> bool:
    return trace.layers is None or layer in trace.layers
