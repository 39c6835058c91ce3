"""Whether an engine with some metrics may be published. It measures nothing, and needs no torch."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.models.scheme import Scheme
from shardwright.system.errors import ShardwrightError

_CALIBRATED = ("gptq", "awq", "smoothquant")


def enforce(metrics: Mapping[str, Any], max_kl: float | None, scheme: Scheme) -> None:
    if faults := metrics["faults"]:
        more = metrics["fault_count"] - 1
        others = f" {more} more failed after it: see `faults` in result.json." if more else ""
        raise ShardwrightError(
            f"The engine disagrees with {metrics['reference']}. {faults[0]}{others} No engine was "
            "published. Try force=[shard,validate], and report a bug if it stays."
        )
    if max_kl is not None and not metrics["kl"] <= max_kl:
        raise ShardwrightError(
            f"The engine is correct, but its KL from the float model is {metrics['kl']:.4g}, over "
            f"validate.max_kl={max_kl:g}. Try {', or '.join(_remedies(scheme))}. A higher "
            "validate.max_kl publishes it as it is, with no new measurement."
        )


def _remedies(scheme: Scheme) -> Iterator[str]:
    formats = scheme.distinct_formats
    if scheme.quantizes_head:
        yield "quantize.head=false, which leaves the head in float"
    if any(format.bits < 8 for format in formats):
        if scheme.method not in _CALIBRATED:
            yield "quantize=gptq with a calibration text"
        yield "a smaller quantize.group_size"
        yield "quantize=int8"
    elif scheme.quantizes_activations:
        yield "quantize=int8, which leaves the activations in float"
    elif formats:
        yield "quantize.ignore for the matrices with the largest relative_errors in result.json"
    else:
        yield "model.dtype=auto and limits.kv_dtype=auto"
