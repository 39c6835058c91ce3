"""One job: check the recipe, run its stages, publish the engine and keep the record."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import Any

import platformdirs
from omegaconf import DictConfig

from shardwright.cli import preflight, recipes
from shardwright.engines import artifacts, publishing
from shardwright.engines.recipe import Recipe
from shardwright.pipelines import graph
from shardwright.pipelines.records import Origin, RunRecord
from shardwright.pipelines.runner import Runner
from shardwright.pipelines.store import locked
from shardwright.planning import host
from shardwright.planning import plan as planner
from shardwright.reporting import provenance
from shardwright.system import files
from shardwright.system.errors import ShardwrightError, describe

log = logging.getLogger(__name__)

_ENGINE_STAGES = {"convert", "shard", "build"}
_EXPORT = "shardwright.stages.export.run"


def run_job(
    config: DictConfig,
    folder: Path,
    search: tuple[Path, ...],
    subfolder: str,
    origin: Origin | None = None,
) -> RunRecord:
    """A failure ends up in the record, so that a sweep goes on."""
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    record = RunRecord(started=started, origin=origin or Origin(Path.cwd(), search))
    try:
        recipe = recipes.from_config(config)
        provenance.note_start(record, config, recipe)
        record.save(folder)
        _run(recipe, folder, search, subfolder, record)
        record.status = "ok"
    except (ShardwrightError, OSError) as error:
        record.error = describe(error)
        log.info("failed: %s", record.error)
    except BaseException as error:
        record.error = describe(error)
        raise
    finally:
        if record.status != "ok":
            record.status = "failed"
        record.save(folder)
    return record


def chosen_stages(recipe: Mapping[str, Any]) -> dict[str, graph.Stage]:
    stages = graph.parse_stages(recipe["pipeline"]["stages"])
    return graph.up_to(recipe["until"], stages) if recipe["until"] else stages


def store_of(recipe: Mapping[str, Any]) -> Path:
    return (
        Path(recipe["store"] or platformdirs.user_cache_dir("shardwright")).expanduser().absolute()
    )


def _run(
    recipe: Recipe,
    folder: Path,
    search: tuple[Path, ...],
    subfolder: str,
    record: RunRecord,
) -> None:
    stages, store = recipe.chosen_stages(), recipe.store_path
    if "download" in stages and recipe.model.source is None:
        raise ShardwrightError("Say which model to build: model.source=<a Hub id or a folder>.")
    makes_engine = stages.keys() >= _ENGINE_STAGES
    exports = not makes_engine and "export" in stages and stages["export"].target == _EXPORT
    output = (
        Path(recipe.output).absolute() / subfolder
        if recipe.output
        else folder / ("export" if exports else "engine")
    )
    if makes_engine or exports:
        publishing.check_replaceable(output)
        if store.resolve().is_relative_to(output.resolve()) or Path.cwd().is_relative_to(
            output.resolve()
        ):
            raise ShardwrightError(
                f"output={output} holds the store or the working folder. Choose another."
            )
    record.memory_budget_bytes = planner.host_budget(recipe.as_dict())
    runner = Runner(
        stages,
        store,
        folder,
        record,
        recipe.launcher.create(),
        record.memory_budget_bytes - host.PARENT,
        recipe.forced_stages(),
        search,
        lambda remaining: preflight.check(recipe.as_dict(), remaining, runner),
    )
    try:
        runner.run()
    finally:
        done = runner.artifacts
        provenance.note_results(record, stages.values(), done)
        if makes_engine and done.keys() >= _ENGINE_STAGES | (stages.keys() & {"validate"}):
            validation = done["validate"].metrics if "validate" in done else None
            with _holding(store, output):
                publishing.publish_engine(artifacts.engine(done, validation), output)
            record.engine = output
        elif exports and (export := done.get("export")):
            with _holding(store, output):
                publishing.publish_export(export.path, export.manifest.files, output)
            record.export = output


def _holding(store: Path, output: Path) -> AbstractContextManager[None]:
    return locked(store / "output" / files.value_digest(output.resolve()), "output")
