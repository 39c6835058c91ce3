"""Quality: how the engine's logits on a text differ from the float model's."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.runtime.probe_plan import scored_rows
from shardwright.validation.reference import Pass, Reference

_LARGEST_EXPONENT = 700


class Quality:
    def __init__(self, reference: Reference, spool: Path, vocab: int) -> None:
        """`spool` has the engine's float32 logits for each token of each window."""
        self._reference, self._spool, self._vocab = reference, spool, vocab
        self._totals, self._tokens, self._windows = Counter[str](), 0, 0

    def add(self, windows: Tensor, hidden: Tensor) -> None:
        """The next windows, with the reference's output of the last layer."""
        device, step = hidden.device, scored_rows(self._vocab, hidden.device.type)
        following = torch.nn.functional.pad(windows[:, 1:], (0, 1), value=-1).flatten().to(device)
        for states, targets in zip(
            hidden.flatten(0, 1).split(step), following.split(step), strict=True
        ):
            floats = self._reference.logits(states, Pass(None))
            offset = 4 * self._tokens * self._vocab
            engine = np.fromfile(self._spool, np.float32, floats.numel(), offset=offset)
            self._totals.update(
                _sums(torch.from_numpy(engine).to(device).view_as(floats), floats, targets)
            )
            self._tokens += len(states)
        self._windows += len(windows)

    def metrics(self) -> dict[str, Any]:
        totals, tokens = self._totals, self._tokens

        def perplexity(loss: str) -> float:
            return math.exp(min(totals[loss] / (tokens - self._windows), _LARGEST_EXPONENT))

        return {
            "perplexity": perplexity("loss"),
            "reference_perplexity": perplexity("reference_loss"),
            "kl": max(totals["kl"] / tokens, 0.0),
            "top1_agreement": totals["agreeing"] / tokens,
            "tokens": tokens,
        }


def _sums(engine: Tensor, floats: Tensor, targets: Tensor) -> dict[str, float]:
    """The logits are [tokens, vocabulary]. `targets`, the next tokens, is -1 where none follows."""
    ours, theirs = engine.log_softmax(-1), floats.log_softmax(-1)
    sums = {
        "loss": torch.nn.functional.nll_loss(ours, targets, ignore_index=-1, reduction="sum"),
        "reference_loss": torch.nn.functional.nll_loss(
            theirs, targets, ignore_index=-1, reduction="sum"
        ),
        "kl": ours.neg_().add_(theirs).mul_(theirs.exp_()).sum(),
        "agreeing": (engine.argmax(-1) == floats.argmax(-1)).sum(),
    }
    return {name: float(value) for name, value in sums.items()}
