"""The process of one of an engine's ranks, which mpiexec starts."""

import os
import queue
import socket
import threading
import traceback
from typing import NoReturn

import torch

from shardwright.engines.folder import rank_folder, read_manifest
from shardwright.runtime.collectives import Collectives, MpiCollectives, NcclCollectives
from shardwright.runtime.memory_profile import DeviceInfo
from shardwright.runtime.rank_messages import Execute, Failure, Load, Output, Ready, ToRank
from shardwright.runtime.sampler import PendingOutput
from shardwright.runtime.worker import Worker
from shardwright.system import mpi
from shardwright.system.errors import describe
from shardwright.system.framing import Channel


def main(address: str) -> NoReturn:
    """The main thread launches steps. One thread receives them, and one sends their outputs."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    channel = Channel[ToRank](connection, ToRank)
    inputs: queue.SimpleQueue[ToRank] = queue.SimpleQueue()
    outputs: queue.SimpleQueue[PendingOutput] = queue.SimpleQueue()
    threading.Thread(target=_receive_inputs, args=(channel, inputs), daemon=True).start()
    try:
        load = inputs.get()
        assert isinstance(load, Load)
        rank, worker = _start(load)
        gpu = torch.cuda.current_device() if load.options.device == "cuda" else None
        threading.Thread(target=_send_outputs, args=(channel, outputs, gpu), daemon=True).start()
        channel.send(Ready(rank, worker.worker_info))
        while True:
            message = inputs.get()
            assert isinstance(message, Execute)
            if (output := worker.launch(message.step)) and worker.layout.is_tp_rank0:
                outputs.put(output)
    except BaseException as error:
        _fail(channel, error)


def _start(load: Load) -> tuple[int, Worker]:
    manifest = load.options.apply(read_manifest(load.engine))
    parallel = manifest.parallel
    world = mpi.join(parallel.world)
    device_info = DeviceInfo.take(load.options.device, world.rank, parallel.world)
    world.Barrier()  # all have measured the free memory before any takes some
    collectives: Collectives
    if (
        device_info.device.type == "cuda"
        and parallel.ranks > 1
        and torch.cuda.device_count() >= parallel.world
    ):
        collectives = NcclCollectives(world.rank, parallel, load.rendezvous, device_info.device)
    else:
        collectives = MpiCollectives(world, parallel)
    rank = world.rank % parallel.ranks
    return world.rank, Worker(
        rank_folder(load.engine, rank), manifest, rank, device_info, collectives, load.options
    )


def _receive_inputs(channel: Channel[ToRank], inputs: queue.SimpleQueue[ToRank]) -> None:
    """Also ends the rank, even inside a collective, once the executor has closed the socket."""
    try:
        while True:
            inputs.put(channel.receive())
    except (EOFError, OSError):
        os._exit(0)
    except BaseException as error:
        _fail(channel, error)


def _send_outputs(
    channel: Channel[ToRank], outputs: queue.SimpleQueue[PendingOutput], gpu: int | None
) -> None:
    try:
        if gpu is not None:
            # The current device is per thread. Left unset, this one would open a context on GPU 0.
            torch.cuda.set_device(gpu)
        while True:
            channel.send(Output(outputs.get().wait()))
    except BaseException as error:
        _fail(channel, error)


def _fail(channel: Channel[ToRank], error: BaseException) -> NoReturn:
    try:
        traceback.print_exception(error)
        channel.send(Failure(describe(error)))
    finally:
        os._exit(1)
