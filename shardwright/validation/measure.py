"""The reference's half of validation: one walk through the layers, for all that the engine ran."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright.engines.manifest import Manifest
from shardwright.formats.floats import Array
from shardwright.runtime.probe_plan import ProbePlan, windows_at_once
from shardwright.system.progress import Advance
from shardwright.validation import ends, traces
from shardwright.validation.comparison import Finding
from shardwright.validation.empty_model import empty_model
from shardwright.validation.layers import LayerCheck, Part
from shardwright.validation.parameters import Parameters
from shardwright.validation.probes import Probe
from shardwright.validation.reference import Pass, Reference
from shardwright.validation.rounding import Rounding
from shardwright.validation.scores import Quality
from shardwright.validation.source import SourceTensors
from shardwright.validation.source_config import Original

log = logging.getLogger(__name__)

MOST_FAULTS = 8


@dataclass(frozen=True)
class EngineResults:
    """What the engine's ranks left on disk."""

    manifest: Manifest
    plan: ProbePlan
    probes: Sequence[Probe]
    windows: Array
    spool: Path


@torch.inference_mode()
@torch.backends.cudnn.flags(enabled=False)  # its convolutions would round to TF32
def measure(
    results: EngineResults, original: Original, device: str, advance: Advance
) -> dict[str, Any]:
    """`advance` is given shares of the work."""
    manifest, spec = results.manifest, results.manifest.spec
    reference = _reference(manifest, original, torch.device(device))
    batches = [
        batch
        for probe in results.probes
        for batch in traces.batches(
            probe,
            results.plan.boundaries,
            reference.rope_scales_past,
            reference.rounding.dtype,
            reference.device,
        )
    ]
    whole = [batch for batch in batches if batch.probe.layers is None]
    passes = {batch: Pass(batch.is_real) for batch in batches}
    embedded = []
    for batch, own in passes.items():
        both = reference.start(batch.ids.repeat(2, 1), own, batch.rope_length)
        if batch in whole:
            embedded.append((batch, both[: len(batch.ids)][batch.is_real]))
    parts = list(ends.check_embedding(reference, manifest, embedded))
    del both, embedded

    quality, routed, tied = Quality(reference, results.spool, spec.vocab), 0, 0
    windows = torch.from_numpy(results.windows)
    groups: Sequence[Tensor] = windows.split(windows_at_once(windows.shape[1], device))
    for group in groups:
        hidden = reference.start(group, text := Pass(None))
        for number in range(len(spec.layers)):
            reference.forget_weights()
            hidden = reference.run_layer(number, hidden, text)
            if group is groups[0]:  # while the layer's weights are at hand
                check = LayerCheck(reference, manifest, number)
                for batch, own in passes.items():
                    if batch.probe.layers is None or number in batch.probe.layers:
                        check.run(batch, own)
                parts += check.parts()
                routed, tied = routed + check.routed, tied + check.tied
                del check
            advance(1 / len(groups) / len(spec.layers))
        reference.forget_weights()
        quality.add(group, hidden)
    log.info("checking the head and the sampler")
    (head,) = ends.check_head(reference, manifest, whole)

    faults = [_sentence(part) for part in (*parts, head) if part.verdict.fault]
    faults += ends.sampler_faults(results.probes, manifest)
    metrics = quality.metrics() | _errors(parts, head) | _coverage(batches)
    metrics |= {"reference": reference.name, "faults": faults[:MOST_FAULTS]}
    return (
        metrics | {"fault_count": len(faults)} | ({"tied_share": tied / routed} if routed else {})
    )


def _reference(manifest: Manifest, original: Original, device: torch.device) -> Reference:
    spec, config, corrections = manifest.spec, original.config, original.corrections
    model = empty_model(config, corrections, spec.vocab, device)
    stored = SourceTensors(original.source, config, original.quantized.checkpoint.adapter)
    tied = bool(corrections.overrides.get("tie_word_embeddings"))
    parameters = Parameters(model, config, stored, original.quantized, insists_on_tying=tied)
    dtypes = (getattr(torch, name) for name in (spec.dtype, manifest.limits.cache_dtype(spec)))
    return Reference(model, config, parameters, Rounding(*dtypes), device)


def _errors(parts: list[Part], head: Part) -> dict[str, Any]:
    """For each figure, the part that is nearest to its limit."""

    def figure(name: str, findings: list[Finding]) -> dict[str, float]:
        nearest = max(findings, key=lambda finding: finding.ratio)
        return {f"{name}_error": nearest.error, f"{name}_error_limit": nearest.limit}

    figures: dict[str, Any] = figure("logit", list(head.verdict.by_phase.values()))
    for name, phase in (("prefill", traces.PREFILL), ("decode", traces.DECODING)):
        if found := [one for part in parts if (one := part.verdict.by_phase.get(phase))]:
            figures |= figure(name, found)
    closest = max((*parts, head), key=lambda part: part.verdict.closest.ratio)
    finding = closest.verdict.closest
    description = f"{closest.where}, {closest.what}, {finding.when}"
    return figures | {"closest": description, "closest_share": finding.ratio}


def _coverage(batches: Sequence[traces.TracedBatch]) -> dict[str, Any]:
    tokens = [token for batch in batches for token in batch.circumstances]
    decodes = (token.step_tokens for token in tokens if token.phase == traces.DECODING)
    return {
        "checked_tokens": len(tokens),
        "longest_sequence": 1 + max(token.position for token in tokens),
        "decode_steps": sorted(set(decodes)),
        "situations": sorted({situation for token in tokens for situation in token.situations}),
    }


def _sentence(part: Part) -> str:
    fault = part.verdict.fault
    assert fault
    place = "In" if part.where.startswith("layer") else "On"
    return (
        f"{place} {part.where}, {part.what} is off by {fault.error:.2%} {fault.when}, where "
        f"rounding explains up to {fault.limit:.2%}."
    )
