"""`shardwright [RECIPE] [KEY=VALUE ...] [-m]`: run the pipeline under Hydra."""

import os
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from shardwright.cli import recipes, summary, sweeps
from shardwright.cli.job import run_job
from shardwright.cli.sweeps import Sweep
from shardwright.pipelines.records import Origin
from shardwright.reporting.record import BuildRecord
from shardwright.system.errors import ShardwrightError

_HYDRA_FLAGS = {
    "-m": 0,
    "--multirun": 0,
    "--resolve": 0,
    "--cfg": 1,
    "-c": 1,
    "--package": 1,
    "-p": 1,
}


def main(arguments: list[str]) -> int:
    flags, words = _split_flags(arguments)
    invocation = recipes.prepare(words, sweeping=bool({"-m", "--multirun"} & set(flags)))
    records = launch(flags, invocation, words)
    return 0 if all(record.status == "ok" for record in records) else 1


def launch(flags: list[str], invocation: recipes.Invocation, words: list[str]) -> list[BuildRecord]:
    """Run one job or a sweep of them, print how they went, and return their records."""
    records: list[BuildRecord] = []
    sweep = uuid.uuid4().hex

    @hydra.main(str(recipes.CONF), recipes.CONFIG_NAME, version_base="1.3")
    def job(config: DictConfig) -> None:
        current = HydraConfig.get()
        folder = Path(current.runtime.output_dir)
        origin = _origin(invocation, sweep)
        subfolder, claims = "", None
        if origin.sweep and _output_varies(config, words):
            claims = Path(current.sweep.dir, ".outputs", sweep)
        elif origin.sweep:
            subfolder = str(origin.job)
        record = run_job(
            config,
            folder,
            invocation.search,
            subfolder,
            origin,
            inputs=invocation.inputs,
            claims=claims,
        )
        records.append(record)
        summary.print_run(record, folder)

    sys.argv[1:] = [*flags, *invocation.overrides, Sweep.OVERRIDE]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, for us to reword
    try:
        with sweeps.launcher_errors(), recipes.hydra_errors():
            job()
    finally:
        if Sweep.folder and (jobs := sweeps.jobs(Sweep.folder, sweep)):
            summary.print_sweep(jobs, Sweep.folder)
            records = [run.record for run in jobs]
    if Sweep.folder and not records:
        raise ShardwrightError(
            f"No job left a record in {Sweep.folder}. Set hydra.sweep.dir to a folder that this "
            "host shares with the jobs' hosts."
        )
    return records


def _origin(invocation: recipes.Invocation, sweep: str) -> Origin:
    current = HydraConfig.get()
    choices = current.runtime.choices.items()
    origin = Origin(
        Path.cwd(),
        invocation.search,
        tuple(current.overrides.task),
        {group: option for group, option in choices if "/" not in group and option},
    )
    sweeping = current.mode == RunMode.MULTIRUN
    return replace(origin, sweep=sweep, job=current.job.num) if sweeping else origin


def _split_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Hydra wants its flags before the overrides, and users put them anywhere."""
    flags, words = [], []
    rest = iter(arguments)
    for word in rest:
        if word in _HYDRA_FLAGS:
            flags += [word, *(next(rest, "") for _ in range(_HYDRA_FLAGS[word]))]
        elif word.startswith("-"):
            raise ShardwrightError(f"Unknown option {word}. Settings are KEY=VALUE: see --help.")
        else:
            words.append(word)
    return flags, words


def _output_varies(config: DictConfig, words: list[str]) -> bool:
    """Whether the jobs of a sweep already have an `output` each."""
    swept = any(word.startswith("output=") and "," in word for word in words)
    return swept or OmegaConf.is_interpolation(config, "output")
