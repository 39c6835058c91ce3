"""The checks of `plan` and `doctor` that a run needs, made before its first uncached stage."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from shardwright.cli import disk
from shardwright.cli.outputs import Output
from shardwright.engines import artifacts
from shardwright.engines.recipe import Recipe
from shardwright.models.layout import Parallel
from shardwright.pipelines.runner import Runner
from shardwright.planning import plan as planner
from shardwright.system.errors import ShardwrightError

_RANK_STAGES = {"shard", "build"}
_STAGES_THAT_RUN_THE_ENGINE = {"validate", "benchmark"}


def check(recipe: Recipe, remaining: Sequence[str], runner: Runner, output: Output | None) -> None:
    if "convert" in runner.stages:
        _check_fit(recipe, remaining, runner, output)
        check_ranks(recipe, remaining, runner)


def check_disk(plan: planner.Plan, recipe: Recipe) -> None:
    """Add to the plan's problems, for a build that finds nothing in the store."""
    output = Output.of(recipe, run_folder=Path.cwd())
    plan.problems += disk.shortages(
        plan.stage_disk_bytes, recipe.store_path, output, done={}, staged_bytes=0
    )


def check_ranks(recipe: Recipe, remaining: Sequence[str], runner: Runner) -> None:
    """Try the launcher now, where a stage would find it broken only after real work."""
    parallel = Parallel(**recipe.parallel.as_dict())
    slow = [name for name in remaining if not _is_instant(name, recipe)]
    first, later = set(slow[:1]), set(slow[1:])
    if parallel.ranks > 1 and later & _RANK_STAGES and not first & _RANK_STAGES:
        runner.prove_launcher()
    if parallel.world > 1 and later & _STAGES_THAT_RUN_THE_ENGINE:
        runner.prove_local_mpi()


def _check_fit(
    recipe: Recipe, remaining: Sequence[str], runner: Runner, output: Output | None
) -> None:
    if "convert" in runner.artifacts:
        spec = artifacts.model(runner.artifacts).spec
    else:
        spec = planner.spec_of(replace(recipe, model=replace(recipe.model, config=None)).as_dict())
    plan = planner.plan(recipe.as_dict(), remaining, spec)
    plan.problems += disk.shortages(
        plan.stage_disk_bytes, runner.store, output, runner.artifacts, runner.pins.staged_bytes()
    )
    if plan.problems:
        raise ShardwrightError(plan.refusal())


def _is_instant(stage: str, recipe: Recipe) -> bool:
    if stage == "download":
        return Path(recipe.model.source or "").is_dir()
    return stage == "convert" or (stage == "quantize" and recipe.quantize.method == "none")
