"""Routed experts on a CPU: each expert is two linear layers, with the CPU's fastest kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from shardwright.kernels import experts as plain
from shardwright.kernels import linear_cpu
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import Linear, RoutedExperts


def bind(
    op: RoutedExperts[Tensor], release: Callable[[], None] = lambda: None
) -> plain.BoundExperts:
    """`release` is called whenever an expert has been copied out of the stored matrices."""
    return _RepackedOnReuse(_StoredExperts(op, release))


@dataclass(frozen=True)
class _StoredExperts:
    op: RoutedExperts[Tensor]
    release: Callable[[], None]

    def layers(self, index: int, bind: Callable[[Linear[Tensor]], Bound]) -> list[Bound]:
        copies = plain.expert_layers(self.op, index)
        self.release()
        return list(map(bind, copies))

    def as_stored(self) -> plain.BoundExperts:
        layers_of = partial(self.layers, bind=linear_cpu.bind_as_stored)
        return partial(plain.run, op=self.op, layers_of=layers_of)

    def repacked(self) -> plain.BoundExperts:
        """It keeps none of the stored matrices, so that their file can be unmapped."""
        op = self.op
        layers = [self.layers(index, linear_cpu.bind) for index in range(len(op.own))]
        router = replace(op.router, weight=op.router.weight.clone())
        op = replace(op, router=router, up=_emptied(op.up), down=_emptied(op.down))
        return partial(plain.run, op=op, layers_of=layers.__getitem__)


class _RepackedOnReuse:
    """Repacking pays from a layer's second use on. A layer that is streamed has only one."""

    def __init__(self, stored: _StoredExperts) -> None:
        self._stored: _StoredExperts | None = stored
        self._run = stored.as_stored()
        self._used = False

    def __call__(self, x: Tensor, shared: Tensor | None, residual: Tensor | None) -> Tensor:
        if self._used and self._stored is not None:
            self._run, self._stored = self._stored.repacked(), None
        self._used = True
        return self._run(x, shared, residual)


def _emptied(stack: Linear[Tensor]) -> Linear[Tensor]:
    return Linear(
        stack.weight.new_empty(0), stack.format, norm=stack.norm, activation=stack.activation
    )
