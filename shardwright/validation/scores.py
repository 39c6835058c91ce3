"""Sums, over some tokens, of how an engine's logits differ from the reference's."""

import torch
from torch import Tensor


@torch.inference_mode()
def score(
    engine: Tensor, floats: Tensor, exact: Tensor, rounded: Tensor, targets: Tensor
) -> dict[str, float]:
    """All are [tokens, vocabulary] but `targets`, the next tokens, which is -1 where none follows.

    `floats` comes from the source's weights, `exact` from the engine's, and `rounded` from the
    engine's with activations rounded to its precisions.
    """
    ours, theirs = engine.log_softmax(-1), floats.log_softmax(-1)
    spread = exact.var(-1).clamp(min=1e-20)
    sums = {
        "loss": torch.nn.functional.nll_loss(ours, targets, ignore_index=-1, reduction="sum"),
        "reference_loss": torch.nn.functional.nll_loss(
            theirs, targets, ignore_index=-1, reduction="sum"
        ),
        "kl": (theirs - ours).mul_(theirs.exp()).sum(),
        "agreeing": (engine.argmax(-1) == floats.argmax(-1)).sum(),
        # Relative to the logits' own spread, so that a flat distribution cannot hide a fault.
        "error": ((engine - exact).var(-1) / spread).sum(),
        "noise": ((rounded - exact).var(-1) / spread).sum(),
    }
    return {name: float(value) for name, value in sums.items()}
