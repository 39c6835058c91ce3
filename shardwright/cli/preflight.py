"""The checks of `plan` and `doctor` that a run needs, made before its first uncached stage."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from shardwright.cli import disk
from shardwright.cli.outputs import Output
from shardwright.engines import artifacts
from shardwright.engines.recipe import Recipe
from shardwright.exporting import limits as export_limits
from shardwright.models.parallel import Parallel
from shardwright.pipelines.runner import Runner
from shardwright.planning import plan as planner
from shardwright.quantization.settings import Settings, choose_scheme
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization.datasets import Dataset

_RANK_STAGES = {"shard", "build"}
_STAGES_THAT_RUN_THE_ENGINE = {"validate", "benchmark"}


def check(recipe: Recipe, remaining: Sequence[str], runner: Runner, output: Output | None) -> None:
    if "convert" in runner.stages:
        _check_fit(recipe, remaining, runner, output)
        check_ranks(recipe, remaining, runner)


def fresh_plan(recipe: Recipe) -> planner.Plan:
    """The plan of a build that finds nothing in the store."""
    plan = _plan(recipe, list(recipe.chosen_stages()), planner.source_model(recipe))
    output = Output.of(recipe, run_folder=Path.cwd())
    plan.problems += disk.shortages(
        plan.stage_disk_bytes, recipe.store_path, output, done={}, staged_bytes=0
    )
    return plan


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
        converted = artifacts.model(runner.artifacts)
        model = planner.SourceModel(converted.spec, converted.scheme)
    else:
        model = planner.source_model(replace(recipe, model=replace(recipe.model, config=None)))
    plan = _plan(recipe, remaining, model)
    plan.problems += disk.shortages(
        plan.stage_disk_bytes, runner.store, output, runner.artifacts, runner.pins.staged_bytes()
    )
    if plan.problems:
        raise ShardwrightError(plan.refusal())


def _plan(recipe: Recipe, stages: Sequence[str], model: planner.SourceModel) -> planner.Plan:
    """After the checks that belong to other packages than the planner."""
    settings = Settings(**recipe.quantize.as_dict())
    scheme = choose_scheme(model.spec, settings, model.scheme)
    if settings.calibrates and "quantize" in stages:
        Dataset.locate(str(settings.calibration), "quantize.calibration", settings.column)
    if "export" in stages and "build" not in stages:
        export_limits.check(model.spec, scheme)
    return planner.plan(recipe, stages, model)


def _is_instant(stage: str, recipe: Recipe) -> bool:
    if stage == "download":
        return Path(recipe.model.source or "").is_dir()
    return stage == "convert" or (stage == "quantize" and recipe.quantize.method == "none")
