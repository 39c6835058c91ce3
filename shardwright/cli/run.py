"""`shardwright [RECIPE] [KEY=VALUE ...] [-m]`: run the pipeline under Hydra."""

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from shardwright.cli import recipes, summary
from shardwright.cli.job import run_job
from shardwright.pipelines.records import RunRecord
from shardwright.pipelines.system.errors import ShardwrightError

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
    jobs: dict[str, RunRecord] = {}

    @hydra.main(str(recipes.CONF), recipes.CONFIG_NAME, version_base="1.3")
    def job(config: DictConfig) -> None:
        hydra_config = HydraConfig.get()
        folder, sweeping = (
            Path(hydra_config.runtime.output_dir),
            hydra_config.mode == RunMode.MULTIRUN,
        )
        chosen = list(hydra_config.overrides.task)
        subfolder = (
            str(hydra_config.job.num) if sweeping and not _output_varies(config, words) else ""
        )
        record = run_job(config, folder, invocation.search, subfolder)
        summary.print_run(record, folder)
        varied = [word for word in chosen if word not in invocation.overrides]
        jobs[" ".join(varied) or str(len(jobs))] = record

    sys.argv[1:] = [*flags, *invocation.overrides]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and we word them
    with recipes.hydra_errors():
        job()
    if len(jobs) > 1:
        summary.print_sweep(jobs)
    return int(any(record.status != "ok" for record in jobs.values()))


def _split_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Hydra wants its flags before the overrides, and users put them anywhere."""
    flags, words, rest = [], [], iter(arguments)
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
