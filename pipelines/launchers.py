"""Launchers: how the processes of a rank stage are started."""

from dataclasses import dataclass
from typing import Protocol

from shardwright.pipelines.system import mpi
from shardwright.pipelines.system.processes import Command


class Launcher(Protocol):
    def most_at_once(self) -> int | None:
        """The launcher's own limit on ranks that run together."""

    def wrap(self, command: Command, workers: int) -> Command:
        """The command that starts `workers` copies of `command`, for two or more."""


@dataclass(frozen=True)
class Mpi:
    workers: int | None = None

    def most_at_once(self) -> int | None:
        return self.workers

    def wrap(self, command: Command, workers: int) -> Command:
        return mpi.launch(command, workers)


class Serial:
    """One rank after another, with no MPI."""

    def most_at_once(self) -> int | None:
        return 1

    def wrap(self, command: Command, workers: int) -> Command:
        return command
