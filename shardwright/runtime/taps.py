"""The places in a layer whose activations a trace keeps, and their files. Needs no torch."""

from pathlib import Path

INPUT = "input"
"""The residual stream before a layer. The head's input is that of the layer after the last."""
HEADS = "heads"
"""A mixer's heads side by side, before its output projection."""
MIXED = "mixed"
"""The residual stream between the mixer and the feed-forward part."""
LOGITS = "logits"
"""They are float32. All else is in the model's dtype."""
PARTIALS = "mixer-partial", "feed-forward-partial"
"""Some features of a sublayer's output on one tensor-parallel rank, before the all-reduce."""

_PARTIAL_FEATURES = 16


def projection(linear: str) -> str:
    """The output of a linear layer that feeds a mixer, by its name in a rank's file."""
    return f"projection-{linear}"


def partial_features(hidden: int) -> slice:
    return slice(0, hidden, max(hidden // _PARTIAL_FEATURES, 1))


def tap_file(folder: Path, layer: int, tap: str, tp_rank: int = 0) -> Path:
    """It holds the traced rows of one step after another, with no header."""
    return folder / f"{layer}.{tap}.{tp_rank}"
