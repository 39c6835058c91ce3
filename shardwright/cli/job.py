"""One job: check the recipe, run its stages, publish the output and keep the record."""

import contextlib
import logging
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from omegaconf import DictConfig

from shardwright.cli import preflight, recipes, secrets
from shardwright.cli.outputs import Output
from shardwright.engines.recipe import Recipe
from shardwright.pipelines.records import Origin
from shardwright.pipelines.runner import Runner
from shardwright.pipelines.store import explaining_permissions
from shardwright.planning import host
from shardwright.planning import plan as planner
from shardwright.reporting import provenance
from shardwright.reporting.record import BuildRecord
from shardwright.system.errors import ShardwrightError, describe
from shardwright.system.redaction import Secrets

log = logging.getLogger(__name__)


def run_job(
    config: DictConfig,
    folder: Path,
    search: tuple[Path, ...],
    subfolder: str,
    origin: Origin | None = None,
    *,
    inputs: Sequence[Path] = (),
    claims: Path | None = None,
) -> BuildRecord:
    """A failure ends up in the record, so that a sweep goes on.

    The output must leave `inputs` alone, and is claimed in `claims`: see `Output.claim`.
    """
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    record = BuildRecord(started=started, origin=origin or Origin(Path.cwd(), search))
    known_secrets = secrets.of_run(config)
    try:
        recipe = recipes.from_config(config)
        provenance.note_start(record, config, recipe)
        record.save(folder, known_secrets)
        if "download" in recipe.chosen_stages() and recipe.model.source is None:
            raise ShardwrightError("Say which model to build: model.source=<a Hub id or a folder>.")
        with explaining_permissions(recipe.store_path):
            if output := Output.of(recipe, folder, subfolder):
                if claims:
                    output.claim(claims, record.origin.job or 0)
                output.check(recipe, folder, inputs)
            _run(recipe, output, folder, record, known_secrets)
        record.status = "ok"
    except (ShardwrightError, OSError) as error:
        record.error = known_secrets.redact(describe(error))
        log.info("failed: %s", record.error)
    except BaseException as error:
        record.error = describe(error)
        raise
    finally:
        if record.status != "ok":
            record.status = "failed"
        record.save(folder, known_secrets)
    return record


def _run(
    recipe: Recipe, output: Output | None, folder: Path, record: BuildRecord, known_secrets: Secrets
) -> None:
    stages = recipe.chosen_stages()
    record.memory_budget_bytes = planner.host_budget(recipe)
    runner = Runner(
        stages=stages,
        store=recipe.store_path,
        folder=folder,
        record=record,
        launcher=recipe.launcher.create(),
        memory=record.memory_budget_bytes - host.PARENT,
        force=recipe.forced_stages(),
        search=record.origin.search,
        before_work=lambda remaining: preflight.check(recipe, remaining, runner, output),
        secrets=known_secrets,
    )
    with contextlib.closing(runner):
        try:
            runner.run()
        finally:
            provenance.note_results(record, stages.values(), runner.artifacts)
        if output and output.publish(stages, runner.artifacts):
            if output.is_export:
                record.export = output.path
            else:
                record.engine = output.path
        runner.pins.release()
