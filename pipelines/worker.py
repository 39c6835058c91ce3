"""A stage's process: it runs its share of the job's ranks, one after another."""

import json
import logging
import os
import traceback
from pathlib import Path
from typing import Any

from shardwright.pipelines import heartbeat, imports, targets
from shardwright.pipelines.context import Context
from shardwright.pipelines.job import Job, Status
from shardwright.system import files, mpi
from shardwright.system.errors import Killed, ShardwrightError, describe


def main(job_file: str) -> None:
    job = Job.load(Path(job_file))
    rank = job.pending[0]
    try:
        with job.staging.writing(), mpi.joined(job.workers, job.rank_variable) as worker:
            for rank in job.ranks_of(worker):
                run_rank(job, rank)
    except BaseException as error:
        try:
            traceback.print_exc()
            killed = error.who if isinstance(error, Killed) else None
            status = Status(error=job.secrets.redact(describe(error)), killed=killed)
            files.write_json(job.status_file(rank), status)
        finally:
            os._exit(1)


def run_rank(job: Job, rank: int) -> None:
    label = f"{job.stage.name}[{rank}]" if job.ranks else job.stage.name
    logging.basicConfig(format=f"%(asctime)s {label} %(levelname)s %(message)s", force=True)
    logging.getLogger().setLevel(logging.INFO)
    with imports.recording(job.stage, job.search) as imported:
        context = Context(job, rank, imported)
        with heartbeat.while_busy(context.report, job.idle_timeout):
            function = targets.load(job.stage.target, job.search)
            context.finish(_as_metrics(function(context, **job.stage.settings)))


def _as_metrics(result: object) -> dict[str, Any]:
    if not isinstance(result, dict | None):
        raise ShardwrightError(f"A stage returns a dict of metrics or None, not {result!r}.")
    metrics: dict[str, Any] = json.loads(json.dumps(result or {}))
    return metrics
