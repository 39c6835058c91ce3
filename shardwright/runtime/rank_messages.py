"""What `MpiExecutor` and its rank processes send each other."""

from pathlib import Path

import msgspec

from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.step import ModelOutput, SchedulerOutput, WorkerInfo


class Load(msgspec.Struct, tag=True):
    """The first message to each rank."""

    engine: Path
    options: LoadOptions
    rendezvous: Path
    """A file through which the ranks set up NCCL."""


class Execute(msgspec.Struct, tag=True):
    step: SchedulerOutput


class Ready(msgspec.Struct, tag=True):
    """Each rank's reply to Load."""

    rank: int
    worker_info: WorkerInfo


class Output(msgspec.Struct, tag=True):
    """The reply to Execute, from tp rank 0 of the last pipeline stage only."""

    output: ModelOutput


class Failure(msgspec.Struct, tag=True):
    error: str


ToRank = Load | Execute
FromRank = Ready | Output | Failure
