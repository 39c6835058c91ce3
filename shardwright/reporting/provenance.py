"""Filling in a run's record: what it ran on, what it read and what it made."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import psutil
from omegaconf import DictConfig, OmegaConf

import shardwright
from shardwright.engines import artifacts
from shardwright.engines.recipe import Recipe
from shardwright.pipelines.graph import Stage
from shardwright.reporting.record import BuildRecord, ModelRevision
from shardwright.system import files, hardware, resources
from shardwright.system.seeds import SEEDS

_PACKAGE = Path(shardwright.__file__).parent
_CODE = (".py", ".yaml", ".json", ".txt")


def note_start(record: BuildRecord, config: DictConfig, recipe: Recipe) -> None:
    """The pipeline stays as written: it refers to the other keys, and may name a secret."""
    record.config = {**recipe.as_dict(), "pipeline": OmegaConf.to_container(config.pipeline)}
    record.seeds = dict(SEEDS)
    record.hardware = _machine() | ({} if recipe.device == "cpu" else _gpus())
    record.software, record.packages = _software(), _packages()


def note_results(record: BuildRecord, stages: Iterable[Stage], done: artifacts.Inputs) -> None:
    if "download" in done and artifacts.SOURCE in done["download"].manifest.files:
        record.source = files.read_json(done["download"].path / artifacts.SOURCE, ModelRevision)
    record.inputs = {
        f"{stage.name}/{path.name}": files.file_digest(path)
        for stage in stages
        for path in map(Path, stage.files)
        if path.is_file()
    }
    record.weights = {
        f"{stage}/{name}": file.digest
        for stage, artifact in done.items()
        for name, file in artifact.manifest.files.items()
        if name.endswith(".safetensors")
    }


@cache
def code_digest() -> str:
    """It tells apart two states of Shardwright that have one version number."""
    sources = {
        str(path.relative_to(_PACKAGE)): path.read_bytes()
        for folder, _, names in os.walk(_PACKAGE, followlinks=True)
        for path in (Path(folder, name) for name in names if name.endswith(_CODE))
    }
    return files.value_digest(sources)


def _machine() -> dict[str, str]:
    with Path("/proc/cpuinfo").open() as lines:
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        processor = next(names, platform.machine())
    return {
        "host": platform.node(),
        "cpu": processor,
        "cores": str(resources.cores()),
        "memory": resources.format_size(psutil.virtual_memory().total),
    }


def _gpus() -> dict[str, str]:
    if not (gpus := hardware.local_gpus()):
        return {}
    import pynvml

    cards = {
        f"gpu {number}": f"{gpu.name}, {resources.format_size(gpu.memory_bytes)}"
        for number, gpu in enumerate(gpus)
    }
    return cards | {"driver": pynvml.nvmlSystemGetDriverVersion()}


def _software() -> dict[str, str]:
    return {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "code": code_digest(),
        **_commit(),
    }


def _commit() -> dict[str, str]:
    if not (_PACKAGE.parent / ".git").exists():
        return {}
    command = ["git", "-C", str(_PACKAGE.parent), "rev-parse", "HEAD"]
    try:
        return {"commit": subprocess.check_output(command, stderr=subprocess.DEVNULL).decode()[:-1]}
    except (OSError, subprocess.CalledProcessError):
        return {}


def _packages() -> dict[str, str]:
    """From the folders' names. importlib.metadata would parse each description, which is slow."""
    found = (
        path.stem.partition("-")
        for entry in reversed(sys.path)
        for path in Path(entry).glob("*.dist-info")
    )
    versions = {name.lower().replace("_", "-"): version for name, _, version in found}
    return dict(sorted(versions.items()))
