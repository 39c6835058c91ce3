"""Run the engine on its real ranks, compare it with transformers, and fail if they disagree."""

from importlib import metadata
from typing import Any

from shardwright.engines import artifacts
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.planning.validation import engine_fits
from shardwright.system import hardware


def survey(inputs: artifacts.Inputs, memory: int, device: str, checks: dict[str, Any]) -> Survey:
    versions = [metadata.version(name) for name in ("shardwright", "transformers")]
    return Survey(identity=[hardware.numerics(device), versions])


def run(context: Context, device: str, checks: dict[str, Any]) -> dict[str, Any]:
    from shardwright.validation.check import Settings, validate

    contents, device = artifacts.engine(context.inputs), hardware.settle_device(device)
    return validate(
        contents.write(context.scratch / "engine"),
        artifacts.quantized(context.inputs),
        Settings(**checks),
        device,
        engine_fits(contents.manifest, device, context.memory, checks["window"]),
        context.scratch,
        context.progress,
    )
