"""The process of one of an engine's ranks, which mpiexec starts."""

import os
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import NoReturn

import torch

from shardwright.engines.folder import rank_folder, read_manifest
from shardwright.runtime.collectives import Collectives, MpiCollectives, NcclCollectives
from shardwright.runtime.mpi_executor import Launch
from shardwright.runtime.step import SchedulerOutput
from shardwright.runtime.worker import DeviceInfo, PendingOutput, Worker
from shardwright.system import files, mpi
from shardwright.system.errors import ShardwrightError, describe
from shardwright.system.processes import become_worker


def main(launch: Launch) -> NoReturn:
    connection = Client(launch.address)
    steps: queue.SimpleQueue[SchedulerOutput] = queue.SimpleQueue()
    answers: queue.SimpleQueue[PendingOutput] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(connection, steps), daemon=True).start()
    threading.Thread(target=_answer, args=(connection, answers), daemon=True).start()
    try:
        rank, worker = _start(launch)
        connection.send((rank, worker.worker_info))
        while True:
            if (answer := worker.launch(steps.get())) and worker.layout.is_tp_rank0:
                answers.put(answer)
    except BaseException as error:
        _fail(connection, error)


def _start(launch: Launch) -> tuple[int, Worker]:
    manifest = launch.options.apply(read_manifest(launch.engine))
    parallel = manifest.parallel
    world = mpi.join(parallel.world)
    seat = DeviceInfo.take(launch.options.device, world.rank, parallel.world)
    world.Barrier()  # all have measured the free memory before any takes some
    collectives: Collectives
    if (
        seat.device.type == "cuda"
        and parallel.ranks > 1
        and torch.cuda.device_count() >= parallel.world
    ):
        collectives = NcclCollectives(world.rank, parallel, launch.rendezvous, seat.device)
    else:
        collectives = MpiCollectives(world, parallel)
    rank = world.rank % parallel.ranks
    return world.rank, Worker(
        rank_folder(launch.engine, rank), manifest, rank, seat, collectives, launch.options
    )


def _receive(connection: Connection, steps: queue.SimpleQueue[SchedulerOutput]) -> None:
    """Also ends the rank, wherever it is, once the engine's owner has gone."""
    try:
        while True:
            steps.put(connection.recv())
    except (EOFError, OSError):
        os._exit(0)


def _answer(connection: Connection, answers: queue.SimpleQueue[PendingOutput]) -> None:
    try:
        while True:
            connection.send(answers.get().wait())
    except BaseException as error:
        _fail(connection, error)


def _fail(connection: Connection, error: BaseException) -> NoReturn:
    try:
        traceback.print_exception(error)
        connection.send(ShardwrightError(describe(error)))
    finally:
        os._exit(1)


if __name__ == "__main__":
    become_worker()
    main(files.read_json(Path(sys.argv[1]), Launch))
