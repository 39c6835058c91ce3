"""The process that runs a stage: `python -m shardwright.pipelines.worker JOB.json`."""

import json
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from shardwright.pipelines import targets
from shardwright.pipelines.context import Context
from shardwright.pipelines.job import Job, Status
from shardwright.pipelines.system import files, mpi
from shardwright.pipelines.system.errors import ShardwrightError, describe
from shardwright.pipelines.system.processes import become_worker


def main(job: Job) -> None:
    rank = job.pending[0]
    try:
        world = mpi.join(job.workers) if job.workers > 1 else None
        for rank in job.pending[world.rank if world else 0 :: job.workers]:
            run_rank(job, rank)
        if world:
            mpi.leave(world)
    except BaseException as error:
        traceback.print_exc()
        files.write_json(job.status_file(rank), Status(error=describe(error)))
        os._exit(1)  # leaving without MPI_Finalize makes the launcher end the other ranks


def run_rank(job: Job, rank: int) -> None:
    label = f"{job.stage.name}[{rank}]" if job.ranks else job.stage.name
    logging.basicConfig(format=f"%(asctime)s {label} %(levelname)s %(message)s", force=True)
    logging.getLogger().setLevel(logging.INFO)
    function = targets.load(job.stage.target, job.search)
    context = Context(job, rank)
    context.finish(_as_metrics(function(context, **job.stage.settings)))


def _as_metrics(result: object) -> dict[str, Any]:
    if not isinstance(result, dict | None):
        raise ShardwrightError(f"A stage returns a dict of metrics or None, not {result!r}.")
    metrics: dict[str, Any] = json.loads(json.dumps(result or {}))
    return metrics


if __name__ == "__main__":
    become_worker()
    main(files.read_json(Path(sys.argv[1]), Job))
