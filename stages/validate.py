"""Run the engine on its real ranks, compare it with transformers, and fail if they disagree."""

from functools import partial
from importlib import metadata
from typing import Any

from shardwright.checkpoints.source import Source
from shardwright.engines import artifacts
from shardwright.models.config import Corrections
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.planning.validation import can_hold_probes
from shardwright.system import files, hardware
from shardwright.tokenization.datasets import Dataset
from shardwright.validation import gate


def survey(inputs: artifacts.Inputs, memory: int, device: str, checks: dict[str, Any]) -> Survey:
    """The limit is no part of the key: it is applied to the metrics, also when they are cached."""
    identity = [hardware.numerics(device), *map(metadata.version, ("shardwright", "transformers"))]
    if checks["text"]:
        identity.append(files.file_digest(Dataset.locate(checks["text"], "validate.text").path))
    return Survey(
        identity=identity,
        keyed_settings={"device": device, "checks": _measured(checks)},
        gate=partial(gate.enforce, max_kl=checks["max_kl"], scheme=artifacts.scheme(inputs)),
    )


def run(context: Context, device: str, checks: dict[str, Any]) -> dict[str, Any]:
    from shardwright.validation.check import Settings, validate
    from shardwright.validation.source_config import Original

    contents, device = artifacts.engine(context.inputs), hardware.settle_device(device)
    converted, settings = context.inputs["convert"].path, Settings(**_measured(checks))
    original = Original(
        files.read_json(converted / artifacts.SOURCE, Source),
        files.read_json(converted / artifacts.CORRECTIONS, Corrections),
        artifacts.quantized(context.inputs),
    )
    metrics = validate(
        contents.write(context.scratch / "engine"),
        original,
        settings,
        device,
        can_hold_probes(
            contents.manifest, device, context.memory, settings.window, settings.max_length
        ),
        context.scratch,
        context.progress,
    )
    if not context.is_gated:  # a pipeline that calls this function without the survey
        gate.enforce(metrics, checks["max_kl"], contents.manifest.scheme)
    return metrics


def _measured(checks: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checks.items() if key != "max_kl"}
