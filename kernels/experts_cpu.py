"""Routed experts on a CPU: each expert is two linear layers, with the CPU's fastest kernels."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from shardwright.kernels import experts as plain
from shardwright.kernels import linear_cpu
from shardwright.kernels.operands import Linear, RoutedExperts


def bind(op: RoutedExperts[Tensor]) -> plain.BoundExperts:
    return _RepackedOnReuse(op)


class _RepackedOnReuse:
    """Repacking pays from a layer's second use on. A layer that is streamed has only one."""

    def __init__(self, op: RoutedExperts[Tensor]) -> None:
        self._stored: RoutedExperts[Tensor] | None = op
        self._run = plain.bind(op)
        self._used = False

    def __call__(self, x: Tensor, shared: Tensor | None, residual: Tensor | None) -> Tensor:
        if self._used and self._stored is not None:
            self._run, self._stored = _repacked(self._stored), None
        self._used = True
        return self._run(x, shared, residual)


def _repacked(op: RoutedExperts[Tensor]) -> plain.BoundExperts:
    """It keeps none of the stored matrices, so that their file can be unmapped."""
    layers = [
        [linear_cpu.bind(layer) for layer in plain.expert_layers(op, index)]
        for index in range(len(op.own))
    ]
    router = replace(op.router, weight=op.router.weight.clone())
    op = replace(op, router=router, up=_emptied(op.up), down=_emptied(op.down))
    return partial(plain.run, op=op, layers_of=layers.__getitem__)


def _emptied(stack: Linear[Tensor]) -> Linear[Tensor]:
    return Linear(
        stack.weight.new_empty(0), stack.format, norm=stack.norm, activation=stack.activation
    )
