"""Where a layer's router sends the calibration tokens, so that experts can run one at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.calibration.activation_cache import ActivationCache
from shardwright.calibration.forward import HookedSublayer


@dataclass(frozen=True)
class Batch:
    """Some tokens for one expert."""

    tokens: Tensor
    """Their numbers, in ascending order."""
    weights: Tensor
    """[tokens, 1]: the router's factor on the expert's output."""
    routed: bool = True
    """If not, they only fill up the expert's statistics, and its output for them is dropped."""


class Routes:
    def __init__(
        self, sublayer: HookedSublayer, stream: Iterable[Tensor], inputs: ActivationCache
    ) -> None:
        """`inputs` is empty, and gets what the experts read."""
        self.inputs, chosen, weights = inputs, [], []
        for x in stream:
            normed, experts, factors = sublayer.route(x)
            inputs.append(normed)
            chosen.append(experts.short())
            weights.append(factors)
        self._batch_size = len(chosen[0])
        self._chosen, self._weights = torch.cat(chosen), torch.cat(weights)  # [tokens, top_k]

    def batches(self, expert: int, at_least: int = 0) -> list[Batch]:
        """The expert's own tokens. If they are too few, evenly spaced others follow."""
        is_chosen = self._chosen == expert
        tokens = is_chosen.any(1).nonzero()[:, 0]
        batches = self._split(tokens, self._weights[is_chosen], routed=True)
        others = is_chosen.any(1).logical_not_().nonzero()[:, 0]
        if (count := min(at_least - len(tokens), len(others))) <= 0:
            return batches
        others = others[torch.arange(count, device=others.device) * len(others) // count]
        # They count as a token's last choice does.
        weights = self._weights[others].amin(1)
        return batches + self._split(others, weights, routed=False)

    def _split(self, tokens: Tensor, weights: Tensor, routed: bool) -> list[Batch]:
        size = self._batch_size
        return [
            Batch(tokens[start : start + size], weights[start : start + size, None], routed)
            for start in range(0, len(tokens), size)
        ]
