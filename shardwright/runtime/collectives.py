"""How the ranks of one replica exchange tensors: not at all, by MPI, or by NCCL."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as distributed
from torch import Tensor

from shardwright.models.parallel import Parallel

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request


class Collectives:
    """A rank on its own, and the interface for the others."""

    capturable = True
    """Whether a CUDA graph can hold all_reduce and all_gather."""

    def all_reduce(self, partial: Tensor) -> Tensor:
        """The sum over this stage's ranks."""
        return partial

    def all_gather(self, columns: Tensor) -> Tensor:
        """This stage's ranks' columns, side by side."""
        return columns

    def all_min(self, value: int) -> int:
        """The least over all ranks of all replicas, which is also a barrier."""
        return value

    def send(self, hidden: Tensor) -> None:
        """To the same rank of the next stage."""
        raise NotImplementedError

    def receive(self, hidden: Tensor) -> None:
        raise NotImplementedError


class MpiCollectives(Collectives):
    """Through host memory: for CPUs, and for ranks that share a GPU."""

    def __init__(self, world: "Intracomm", parallel: Parallel) -> None:
        self._world, self._tp = world, parallel.tp
        self._stage = world.Split(world.rank // parallel.tp, world.rank)
        self.capturable = parallel.tp == 1

    def all_reduce(self, partial: Tensor) -> Tensor:
        if self._tp == 1:
            return partial
        own = partial.to("cpu", torch.float32).contiguous()
        total = torch.empty_like(own)
        _finish(self._stage.Iallreduce(own.numpy(), total.numpy()))
        return total.to(partial)

    def all_gather(self, columns: Tensor) -> Tensor:
        if self._tp == 1:
            return columns
        gathered = torch.empty(self._tp, *columns.shape, dtype=columns.dtype)
        _finish(self._stage.Iallgather(_bytes(columns.cpu()), _bytes(gathered)))
        return gathered.to(columns.device).transpose(0, 1).flatten(1)

    def all_min(self, value: int) -> int:
        values = torch.empty(self._world.size, dtype=torch.int64)
        own = torch.tensor([value])
        _finish(self._world.Iallgather(own.numpy(), values.numpy()))
        return int(values.min())

    def send(self, hidden: Tensor) -> None:
        _finish(self._world.Isend(_bytes(hidden.cpu()), self._world.rank + self._tp))

    def receive(self, hidden: Tensor) -> None:
        arrived = hidden if hidden.is_cpu else torch.empty_like(hidden, device="cpu")
        _finish(self._world.Irecv(_bytes(arrived), self._world.rank - self._tp))
        hidden.copy_(arrived)


class NcclCollectives(Collectives):
    """For ranks that each have a GPU of their own."""

    def __init__(
        self, rank: int, parallel: Parallel, rendezvous: Path, device: torch.device
    ) -> None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # Not a file:// URI, which torch does not decode: a path with a space or an @ would hang.
        store = distributed.FileStore(str(rendezvous), parallel.world)  # type: ignore[attr-defined]
        distributed.init_process_group(
            "nccl", store=store, rank=rank, world_size=parallel.world, device_id=device
        )
        self._rank, self._tp, self._device = rank, parallel.tp, device
        self._stage, _ = distributed.new_subgroups(parallel.tp)

    def all_reduce(self, partial: Tensor) -> Tensor:
        distributed.all_reduce(partial, group=self._stage)
        return partial

    def all_gather(self, columns: Tensor) -> Tensor:
        gathered = columns.new_empty(self._tp, *columns.shape)
        distributed.all_gather_into_tensor(gathered, columns, group=self._stage)
        return gathered.transpose(0, 1).flatten(1)

    def all_min(self, value: int) -> int:
        least = torch.tensor([value], device=self._device)
        distributed.all_reduce(least, op=distributed.ReduceOp.MIN)
        return int(least)

    def send(self, hidden: Tensor) -> None:
        distributed.send(hidden, self._rank + self._tp)

    def receive(self, hidden: Tensor) -> None:
        distributed.recv(hidden, self._rank - self._tp)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(torch.uint8).numpy().data


def _finish(request: "Request") -> None:
    # MPI's own wait spins, which starves the rank that it waits for when ranks outnumber cores.
    while not request.Test():
        os.sched_yield()
