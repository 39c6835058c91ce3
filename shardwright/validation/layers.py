"""Checking each part of a layer on the input that it had in the engine (teacher forcing).

Hooks on the reference's modules compare what they computed with the engine's trace, and then put
the engine's values in its place. So rounding does not add up, and a fault shows where it is.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.engines.manifest import Manifest
from shardwright.models.parallel import TPRank
from shardwright.models.tensors import TensorSpec
from shardwright.runtime import taps
from shardwright.validation.comparison import Comparison, Verdict
from shardwright.validation.reference import LINEARS, Pass, Reference, StopLayer
from shardwright.validation.traces import TracedBatch

# The first of these that a layer has reads the residual stream after the mixer.
_FEED_FORWARD_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2")
_OUTPUT, _FEED_FORWARD = "the output projection", "the feed-forward part"
_STANDS_OUT = 3


@dataclass(frozen=True)
class Part:
    """What was checked, and how it did."""

    where: str
    what: str
    verdict: Verdict


@dataclass(frozen=True)
class _Key:
    what: str
    tp_rank: int | None
    is_long: bool
    first_head: int | None = None


class LayerCheck:
    def __init__(self, reference: Reference, manifest: Manifest, number: int) -> None:
        self._reference, self._number, self._rounding = reference, number, reference.rounding
        self._spec, self._module = manifest.spec.layers[number], reference.layers[number]
        self._hidden, tp = manifest.spec.hidden, manifest.parallel.tp
        self._ranks = [rank for rank, one in enumerate(manifest.layouts) if number in one.layers]
        slices = (manifest.spec.layer_slices(number, TPRank(rank, tp)) for rank in range(tp))
        self._slices = [[one for one in own if one.tensor.kind == "weight"] for own in slices]
        self._linears: dict[nn.Module, dict[TensorSpec, tuple[Tensor, Tensor]]] = {
            module: reference.parameters.stored_rows(f"{reference.names[module]}.weight")
            for module in self._module.modules()
            if isinstance(module, LINEARS)
        }
        self._comparisons: dict[_Key, Comparison] = {}
        self._partials: dict[str, Callable[[], list[float]]] = {}
        self.routed = self.tied = 0
        """The tokens that went through a router, and those that were left out as near ties."""

    def run(self, batch: TracedBatch, own: Pass) -> None:
        stream = batch.read(self._number, taps.INPUT)
        self._batch, self._stream = batch, stream
        self._reference.experts.tied = None
        with ExitStack() as hooks, suppress(StopLayer):
            for handle in self._hooks():
                hooks.enter_context(handle)
            output = self._reference.run_layer(self._number, self._doubled(stream), own)
            whole = "the layer's output" if self._spec.parallel_residual else _FEED_FORWARD
            engine = batch.read(self._number + 1, taps.INPUT)
            self._compare(
                whole, engine, output, base=self._stream, tied=self._reference.experts.tied
            )

    def parts(self) -> Iterator[Part]:
        """In the order of the forward pass."""
        for key, comparison in self._comparisons.items():
            if (verdict := comparison.verdict()) is None:
                continue
            what, tp_rank = key.what, key.tp_rank
            if key.first_head is not None:
                what = f"{what} {key.first_head + (verdict.fault or verdict.closest).head}"
            if verdict.fault and key.what in self._partials:
                tp_rank = _standing_out(self._partials[key.what]())
            ranks = self._ranks if tp_rank is None else [self._ranks[tp_rank]]
            yield Part(f"layer {self._number} on {named_ranks(ranks)}", what, verdict)

    def _hooks(self) -> Iterator[Any]:
        batch, mixer = self._batch, self._spec.mixer
        for linear, tensors in self._linears.items():
            fused = {tensor.fused for tensor in tensors}
            if any(batch.has(self._number, taps.projection(name)) for name in fused):
                yield linear.register_forward_hook(self._force_projection)
            elif mixer.output_linear in fused:
                yield linear.register_forward_pre_hook(self._force_heads)
            elif self._spec.feed_forward.output_linear in fused:
                yield linear.register_forward_pre_hook(partial(self._keep_input, 1))
            elif "kv_b" in fused:  # its input is what latent attention caches
                yield linear.register_forward_pre_hook(self._round_latent)
        if batch.has(self._number, taps.MIXED):
            name = next(name for name in _FEED_FORWARD_NORMS if hasattr(self._module, name))
            yield getattr(self._module, name).register_forward_pre_hook(self._force_stream)

    def _force_projection(self, linear: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        """A rank's file has its slices of the fused tensors side by side."""
        computed = self._real(output)
        forced = computed[0].clone()
        for tensor, (places, rows) in self._linears[linear].items():
            # Under a wrong mapping some rows may be elsewhere. They then differ from column 0.
            columns = (
                places.new_zeros(tensor.shape[0]).index_put_((rows,), places).to(output.device)
            )
            for rank, slices in enumerate(self._slices):
                fused = [one for one in slices if one.tensor.fused == tensor.fused]
                index = [one.tensor for one in fused].index(tensor)
                start, own = sum(len(one.rows) for one in fused[:index]), fused[index].rows
                tap, where = taps.projection(tensor.fused), columns[own.start : own.stop]
                engine = self._batch.read(self._number, tap, rank, slice(start, start + len(own)))
                self._add(f"the projection {tensor.module}", rank, engine, computed[..., where])
                forced[:, where] = engine
        rounded = self._rounding.stored(forced)
        if not self._reference.has_attention_interface:
            self._round_as_cached(linear, rounded)
        return self._doubled(forced, rounded).view(output.shape)

    def _round_as_cached(self, linear: nn.Module, projected: Tensor) -> None:
        size = self._spec.attention.head_dim
        for tensor, (places, _) in self._linears[linear].items():
            if tensor.module in ("k", "v"):
                heads = projected[:, places].unflatten(1, (-1, size))
                projected[:, places] = self._rounding.cached(heads).flatten(1)

    def _round_latent(self, linear: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        exact, rounded = inputs[0].chunk(2)
        return torch.cat([exact, self._rounding.cached(rounded)])

    def _force_heads(self, linear: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        computed = self._real(inputs[0])
        forced = torch.empty_like(computed[0])
        size = forced.shape[1] // self._spec.mixer.max_tp
        for rank, columns in enumerate(self._columns(linear)):
            engine = forced[:, columns] = self._batch.read(self._number, taps.HEADS, rank)
            heads = range(columns.start // size, columns.stop // size)
            self._add("head", rank, engine, computed[..., columns], heads=heads)
        if self._batch.probe.layers is not None:
            raise StopLayer
        x = self._doubled(forced).view(inputs[0].shape)
        self._keep_input(0, linear, (x,))
        return x

    def _force_stream(self, norm: nn.Module, inputs: tuple[Tensor]) -> None:
        """In place, since the layer has the same tensor as its residual."""
        engine = self._batch.read(self._number, taps.MIXED)
        self._compare(_OUTPUT, engine, inputs[0], base=self._stream)
        self._stream = engine
        inputs[0].copy_(self._doubled(engine))

    def _keep_input(self, sublayer: int, linear: nn.Module, inputs: tuple[Tensor]) -> None:
        """If a sum over ranks turns out wrong, each rank's term is computed from this."""
        if self._batch.has(self._number, tap := taps.PARTIALS[sublayer]):
            x = self._real(inputs[0])[0]
            errors = partial(self._partial_errors, self._batch, tap, linear, x)
            self._partials.setdefault((_OUTPUT, _FEED_FORWARD)[sublayer], errors)

    def _partial_errors(
        self, batch: TracedBatch, tap: str, linear: nn.Module, x: Tensor
    ) -> list[float]:
        features, matrix = taps.partial_features(self._hidden), self._reference.matrix_of(linear)
        rows = [matrix.read(range(row, row + 1)) for row in range(self._hidden)[features]]
        weight, errors = torch.cat(rows).to(x), []
        for rank, columns in enumerate(self._columns(linear)):
            expected = x[:, columns] @ weight[:, columns].T
            if rank == 0 and isinstance(linear.bias, Tensor):
                expected += linear.bias[features]
            error = batch.read(self._number, tap, rank) - expected
            errors.append(float((error.norm(dim=1) / expected.norm(dim=1)).nanmean()))
        return errors

    def _columns(self, linear: nn.Module) -> list[slice]:
        """Each rank's inputs of a row-parallel layer."""
        own = [
            next(one.columns for one in slices if one.tensor in self._linears[linear])
            for slices in self._slices
        ]
        return [slice(columns.start, columns.stop) for columns in own]

    def _compare(
        self, what: str, engine: Tensor, output: Tensor, base: Tensor, tied: Tensor | None = None
    ) -> None:
        if tied is not None:
            self.routed += len(self._batch.computed)
            self.tied += int(tied[self._batch.computed].sum())
        self._add(what, None, engine, self._real(output), base=base, tied=tied)

    def _add(
        self,
        what: str,
        tp_rank: int | None,
        engine: Tensor,
        computed: Tensor,
        *,
        base: Tensor | None = None,
        tied: Tensor | None = None,
        heads: range | None = None,
    ) -> None:
        batch = self._batch
        key = _Key(what, tp_rank, batch.probe.layers is not None, heads.start if heads else None)
        if key not in self._comparisons:
            self._comparisons[key] = Comparison(self._rounding, len(heads) if heads else None)
        rows, tokens = batch.computed, batch.circumstances
        if tied is not None:
            kept = ~tied[rows]
            rows, tokens = (
                rows[kept],
                [one for one, k in zip(tokens, kept.tolist(), strict=True) if k],
            )
        exact, rounded = computed[:, rows]
        own_base = None if base is None else base[rows]
        self._comparisons[key].add(engine[rows], exact, rounded, tokens, own_base)

    def _real(self, both: Tensor) -> Tensor:
        """[2, real tokens, features]"""
        return both.reshape(2, self._batch.is_real.numel(), -1)[:, self._batch.is_real.flatten()]

    def _doubled(self, exact: Tensor, rounded: Tensor | None = None) -> Tensor:
        halves = exact, exact if rounded is None else rounded
        return torch.cat([self._batch.padded(half) for half in halves])


def named_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"


def _standing_out(errors: list[float]) -> int | None:
    *_, second, worst = sorted(errors)
    return errors.index(worst) if worst > _STANDS_OUT * second else None
