"""Running and quantizing a layer's experts, each over all of its tokens before the next is read.

Memory so holds one expert and its two Hessians, however many the layer has.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.calibration import smoothing
from shardwright.calibration.activation_cache import ActivationCache
from shardwright.calibration.expert_weights import QuantizedExperts
from shardwright.calibration.fitting import fit
from shardwright.calibration.forward import FloatWeights
from shardwright.calibration.routes import Batch, Routes
from shardwright.calibration.solving import Quantizer
from shardwright.calibration.statistics import Magnitudes, Moments
from shardwright.kernels.experts import activate
from shardwright.kernels.operands import RoutedExperts
from shardwright.models.experts import EXPERT_DOWN, EXPERT_UP, Experts

_UP, _DOWN = f"{EXPERT_UP}.weight", f"{EXPERT_DOWN}.weight"


def run_experts(
    op: RoutedExperts[Tensor],
    load: Callable[[int], FloatWeights],
    routes: Routes,
    sums: ActivationCache,
) -> None:
    """Add each expert's weighted outputs to `sums`."""
    for expert in range(op.count):
        if batches := routes.batches(expert):
            weights = load(expert)
            inner = (_inner(routes.inputs.rows(batch.tokens), weights, op) for batch in batches)
            _add_outputs(batches, inner, weights, sums)


@dataclass(frozen=True, kw_only=True)
class ExpertFitter:
    """Quantizes experts so that, on their own tokens, they give what the float model's do."""

    spec: Experts
    op: RoutedExperts[Tensor]
    solver: str
    result: QuantizedExperts
    routes: Routes
    """Of the quantized model. SmoothQuant runs none, and has the float model's."""
    float_inputs: ActivationCache
    importance: Tensor
    """[tokens, 1]"""
    column_factors: Tensor | None
    """What smoothing divided the experts' input by."""
    cache: Callable[[int], ActivationCache]
    """An empty one, for so many tokens."""

    def quantize(self, expert: int, weights: FloatWeights, sums: ActivationCache | None) -> None:
        """Settle one expert's matrices, and add its weighted outputs to any `sums`."""
        # With fewer tokens than columns a Hessian is singular, so others' tokens fill it up.
        batches = self.routes.batches(expert, at_least=max(weights[_DOWN].shape))
        remark = None if batches[0].routed else "no tokens, so fitted to a sample of all"
        factors = [self.importance[batch.tokens] * batch.weights for batch in batches]
        tokens = sum(len(batch.tokens) for batch in batches)

        wanted, seen = self.cache(tokens), Magnitudes()
        for batch, factor in zip(batches, factors, strict=True):
            wanted.append(inner := _inner(self.float_inputs.rows(batch.tokens), weights, self.op))
            seen.add(inner, factor)
        inner_factors = self._smooth(weights, seen)
        if sums is None:
            for module, format in self.result.formats.items():
                rounded = Quantizer(format).round_to_nearest(matrix := weights[f"{module}.weight"])
                weights[f"{module}.weight"] = self.result.settle(
                    module, expert, matrix, rounded, remark
                )
            return

        def settle(module: str, hessian: Tensor, error: Tensor | None = None) -> None:
            _shrink(hessian, factors)
            matrix, format = weights[f"{module}.weight"], self.result.formats[module]
            rounded, trouble = fit(matrix, format, self.solver, hessian, error)
            weights[f"{module}.weight"] = self.result.settle(
                module, expert, matrix, rounded, trouble or remark
            )

        if EXPERT_UP in self.result.formats:
            moments = Moments()
            for batch, factor in zip(batches, factors, strict=True):
                moments.add(self.routes.inputs.rows(batch.tokens), importance=factor)
            settle(EXPERT_UP, moments.take_hessian())
        actual = self.cache(tokens)
        for batch in batches:
            actual.append(_inner(self.routes.inputs.rows(batch.tokens), weights, self.op))
        if EXPERT_DOWN in self.result.formats:  # it makes up for the errors in what it reads
            moments = Moments()
            for x, exact, factor in zip(actual, wanted, factors, strict=True):
                moments.add(x, exact.float() / inner_factors - x, factor)
            settle(EXPERT_DOWN, moments.take_hessian(), weights[_DOWN] @ moments.cross)
        _add_outputs(batches, actual, weights, sums)

    def _smooth(self, weights: FloatWeights, seen: Magnitudes) -> Tensor | float:
        """Returns what the activations between the two matrices are now divided by."""
        formats = self.result.formats
        if self.column_factors is not None:
            weights[_UP] *= self.column_factors
        pair = self.spec.expert_smoothing_pair
        if pair and pair.producer in formats and pair.consumer in formats:
            return smoothing.smooth_pair(weights, pair, seen, formats[pair.consumer])
        return 1.0


def _inner(x: Tensor, weights: FloatWeights, op: RoutedExperts[Tensor]) -> Tensor:
    """What an expert's down projection reads."""
    gate, up = _linear(x, weights, EXPERT_UP).chunk(2, dim=1)
    return activate(gate, up, op).to(x.dtype)


def _add_outputs(
    batches: Sequence[Batch], inner: Iterable[Tensor], weights: FloatWeights, sums: ActivationCache
) -> None:
    for batch, x in zip(batches, inner, strict=True):
        if batch.routed:
            sums.add_to_rows(batch.tokens, _linear(x, weights, EXPERT_DOWN).mul_(batch.weights))


def _linear(x: Tensor, weights: FloatWeights, module: str) -> Tensor:
    y = F.linear(x, weights[f"{module}.weight"].to(x.dtype)).float()
    return y.add_(weights[f"{module}.bias"]) if f"{module}.bias" in weights else y


def _shrink(hessian: Tensor, factors: Sequence[Tensor]) -> None:
    """Damp a Hessian by its columns over its tokens, as Ledoit-Wolf shrinkage does.

    An expert sees few tokens. With GPTQ's usual 1%, their chance correlations are fitted as if they
    were real, and other text comes out worse than with plain rounding.
    """
    squares = torch.cat(list(factors)).double().square_()
    tokens = float((squares.sum().square() / squares.square().sum()).nan_to_num_())  # Kish's count
    diagonal = hessian.diagonal()
    diagonal += (0.5 * diagonal + 1.5 * diagonal.mean()) * (len(hessian) / max(tokens, 1.0))
