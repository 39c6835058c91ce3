"""The error for logits that are not finite, with the place in a trace where that began."""

from pathlib import Path

import numpy as np

from shardwright.engines.manifest import Manifest
from shardwright.formats.floats import is_finite, numpy_dtype
from shardwright.runtime import taps
from shardwright.system.errors import ShardwrightError

# In the order of the forward pass.
_PLACES = {
    taps.INPUT: "at its input",
    taps.projection("*"): "in its projections",
    taps.HEADS: "in its heads",
    taps.MIXED: "after its output projection",
}


def not_finite(manifest: Manifest, trace: Path | None = None) -> ShardwrightError:
    where = _first_place(manifest, trace) if trace else ""
    remedy = "Try force=[shard,validate], and report a bug if it stays."
    if manifest.spec.dtype == "float16":
        remedy = "The activations may overflow model.dtype=float16: use bfloat16 or auto."
    return ShardwrightError(f"The engine's logits are not finite{where}. {remedy}")


def _first_place(manifest: Manifest, trace: Path) -> str:
    dtype = numpy_dtype(manifest.spec.dtype)
    for layer in range(len(manifest.spec.layers)):
        ranks = [rank for rank, layout in enumerate(manifest.layouts) if layer in layout.layers]
        for tap, place in _PLACES.items():
            for tp_rank, rank in enumerate(ranks):
                for path in trace.glob(taps.tap_file(trace, layer, tap, tp_rank).name):
                    if (values := np.fromfile(path, dtype)).size and not is_finite(values):
                        return f", first in layer {layer} on rank {rank}, {place}"
    return ""
