"""transformers' routed experts with one expert in memory at a time, and its routers' near ties."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from shardwright.system.seeds import SEEDS
from shardwright.validation.parameters import Parameter
from shardwright.validation.rounding import Rounding

LoadExpert = Callable[[nn.Module, str, int], tuple[Tensor, Parameter]]
"""One expert's part of a module's parameter, as [outputs, inputs]."""

# A token is tied if noise of this many roundings changes its experts in one of so many trials, each
# with both signs. A correct engine then differs on fewer than one untied token in ten million.
_TIE_ROUNDINGS = 6
_TIE_TRIALS = 16


def experts_of(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each router, with its experts."""
    for parent in model.modules():
        children = dict(parent.named_children())
        if "experts" in children:
            yield children.get("router") or children["gate"], children["experts"]


class ExpertsRunner:
    def __init__(self, load: LoadExpert, rounding: Rounding) -> None:
        self._load, self._rounding = load, rounding
        self._modules: set[nn.Module] = set()
        self.is_real: Tensor | None = None
        """Of the pass that is running."""
        self.tied: Tensor | None = None
        """Set by a pass beside the engine: the real tokens whose experts rounding could change."""

    def attach(self, router: nn.Module, experts: nn.Module) -> None:
        self._modules.add(experts)
        experts.forward = partial(self._run, experts)
        router.register_forward_pre_hook(self._find_ties)

    def runs(self, module: nn.Module) -> bool:
        return module in self._modules

    def _run(self, experts: nn.Module, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and their `weights` are [tokens, top k]."""
        y, is_rounded = torch.zeros_like(x), torch.zeros(len(x), dtype=torch.bool, device=x.device)
        if self.is_real is not None:
            chosen = chosen.where(self.is_real.flatten().repeat(2)[:, None], -1)
            is_rounded[len(x) // 2 :] = True
        for expert in chosen[chosen >= 0].unique().tolist():
            tokens, places = torch.where(chosen == expert)
            own = {
                name: self._part(experts, name, expert, is_rounded[tokens])
                for name, _ in experts.named_parameters()
            }
            # With one choice for each token, the class keeps the tokens in their order.
            with patch.dict(experts._parameters, own):
                routing = chosen[tokens, places, None], weights[tokens, places, None]
                y.index_add_(0, tokens, type(experts).forward(experts, x[tokens], *routing))
        return y

    def _part(self, experts: nn.Module, name: str, expert: int, is_rounded: Tensor) -> Any:
        values, parameter = self._load(experts, name, expert)
        if name.endswith("bias"):
            return _OneExpert(values.flatten())

        def multiply(x: Tensor) -> Tensor:
            rounded = self._rounding.multiplied(x, parameter.format)
            y = rounded.where(is_rounded[:, None], x) @ values.T
            return self._rounding.stored(y).where(is_rounded[:, None], y)

        return _OneExpert(_Weight(multiply))

    def _find_ties(self, router: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self.is_real is None:
            return
        x = inputs[0].reshape(2, -1, inputs[0].shape[-1])[0, self.is_real.flatten()]

        def choice(rows: Tensor) -> Tensor:
            # With a row more, no linear layer takes them for a pass's two halves.
            rows = torch.cat([rows, rows[: 1 - len(rows) % 2]])
            outputs = type(router).forward(router, rows)
            indices: Tensor = next(one for one in outputs if not one.is_floating_point())
            return indices[: len(x)].sort(-1).values

        generator = torch.Generator(x.device).manual_seed(SEEDS["validate"])
        size = _TIE_ROUNDINGS * self._rounding.unit_roundoff * 0.75  # rounding's mean reach
        exact, self.tied = choice(x), torch.zeros(len(x), dtype=torch.bool, device=x.device)
        for _ in range(_TIE_TRIALS):
            noise = torch.empty_like(x).uniform_(-size, size, generator=generator).mul_(x)
            self.tied |= ((choice(x + noise) != exact) | (choice(x - noise) != exact)).any(-1)


class _OneExpert:
    """Stands for a stack of experts, of which the class will ask for only one."""

    def __init__(self, part: Any) -> None:
        self._part = part

    def __getitem__(self, expert: Any) -> Any:
        return self._part


class _Weight:
    """Stands for a matrix in `F.linear(x, weight)` and in `x @ weight`."""

    def __init__(self, multiply: Callable[[Tensor], Tensor]) -> None:
        self.multiply = multiply

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: tuple[Tensor, "_Weight"], options: Any = None
    ) -> Tensor:
        x, weight = arguments
        return weight.multiply(x)
