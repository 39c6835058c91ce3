"""The checks of `plan` and `doctor` that a run needs, made before its first uncached stage."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwright.engines import artifacts
from shardwright.models.layout import Parallel
from shardwright.pipelines import garbage_collection
from shardwright.pipelines.runner import Runner
from shardwright.planning import plan as planner
from shardwright.system.errors import ShardwrightError

_RANK_STAGES = {"shard", "build"}
_ENGINE_STAGES = {"validate", "benchmark"}


def check(recipe: Mapping[str, Any], remaining: Sequence[str], runner: Runner) -> None:
    if "convert" in runner.stages:
        _check_fit(recipe, remaining, runner)
        check_ranks(recipe, remaining, runner)


def _check_fit(recipe: Mapping[str, Any], remaining: Sequence[str], runner: Runner) -> None:
    if "convert" in runner.artifacts:
        spec = artifacts.model(runner.artifacts).spec
    else:
        spec = planner.spec_of({**recipe, "model": {**recipe["model"], "config": None}})
    plan = planner.plan(recipe, remaining, spec)
    planner.check_disk(plan, runner.store, garbage_collection.unfinished_bytes(runner.store))
    if plan.problems:
        raise ShardwrightError(plan.refusal())


def check_ranks(recipe: Mapping[str, Any], remaining: Sequence[str], runner: Runner) -> None:
    """Prove the launcher now, where a stage would find it broken only after real work."""
    parallel = Parallel(**recipe["parallel"])
    slow = [name for name in remaining if not _is_instant(name, recipe)]
    first, later = set(slow[:1]), set(slow[1:])
    if parallel.ranks > 1 and later & _RANK_STAGES and not first & _RANK_STAGES:
        runner.prove_launcher()
    if parallel.world > 1 and later & _ENGINE_STAGES:
        runner.prove_local_mpi()


def _is_instant(stage: str, recipe: Mapping[str, Any]) -> bool:
    if stage == "download":
        return Path(recipe["model"]["source"]).is_dir()
    return stage == "convert" or (stage == "quantize" and recipe["quantize"]["method"] == "none")
