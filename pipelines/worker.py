"""The process that runs a stage: `python -m shardwright.pipelines.worker JOB.json`."""

import contextlib
import json
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from shardwright.pipelines import heartbeat, targets
from shardwright.pipelines.context import Context
from shardwright.pipelines.job import Job, Status
from shardwright.system import files, mpi
from shardwright.system.errors import Killed, ShardwrightError, describe
from shardwright.system.processes import become_worker


def main(job: Job) -> None:
    rank = job.pending[0]
    try:
        with job.staging.writing(), mpi.membership(job.workers, job.number_variable) as number:
            for rank in job.share(number):
                run_rank(job, rank)
    except BaseException as error:
        try:
            killed = error.who if isinstance(error, Killed) else None
            with contextlib.suppress(OSError):  # the log is on a disk that may be full
                traceback.print_exc()
            files.write_json(job.status_file(rank), Status(error=describe(error), killed=killed))
        finally:
            os._exit(1)


def run_rank(job: Job, rank: int) -> None:
    label = f"{job.stage.name}[{rank}]" if job.ranks else job.stage.name
    logging.basicConfig(format=f"%(asctime)s {label} %(levelname)s %(message)s", force=True)
    logging.getLogger().setLevel(logging.INFO)
    context = Context(job, rank)
    with heartbeat.while_busy(context.report, job.idle_timeout):
        function = targets.load(job.stage.target, job.search)
        context.finish(_as_metrics(function(context, **job.stage.settings)))


def _as_metrics(result: object) -> dict[str, Any]:
    if not isinstance(result, dict | None):
        raise ShardwrightError(f"A stage returns a dict of metrics or None, not {result!r}.")
    metrics: dict[str, Any] = json.loads(json.dumps(result or {}))
    return metrics


if __name__ == "__main__":
    become_worker()
    main(files.read_json(Path(sys.argv[1]), Job))
