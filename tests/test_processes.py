"""Supervised processes, and the messages that they exchange."""

import asyncio
import enum
import pickle
import queue
import socket
import struct
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from shardwright.formats.floats import Array
from shardwright.runtime import rank_process
from shardwright.system import framing, mpi
from shardwright.system.errors import Killed
from shardwright.system.processes import Command, SupervisedProcess, is_alive


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Message:
    values: Array | None = None
    count: int = 0
    scale: float = 0.0
    colour: Colour = Colour.RED
    path: Path = Path()


def round_trip(message):
    return framing.Decoder(Message).decode(framing.encode(message)[4:])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_arrays_of_any_dtype_shape_and_order(array):
    back = round_trip(Message(array.T)).values
    assert (back.dtype, back.shape) == (array.dtype, array.T.shape)
    assert back.tobytes() == array.T.tobytes()
    assert back.flags.writeable and back.flags.aligned


def test_values_that_python_callers_pass():
    sent = Message(np.arange(3), count=10**30, scale=np.float32(0.5), path=Path("/caf\udce9"))
    back = round_trip(sent)
    assert (back.count, back.scale, back.colour, back.path) == (10**30, 0.5, Colour.RED, sent.path)
    assert back.values.tolist() == [0, 1, 2]
    assert round_trip(Message(count=4.0, scale=float("inf"))) == Message(None, 4, float("inf"))


def test_no_python_object_is_sent_or_received():
    with pytest.raises(TypeError, match="Python objects"):
        framing.encode(Message(np.array([print])))
    with pytest.raises(msgspec.DecodeError):
        framing.Decoder(Message).decode(pickle.dumps(Message()))


def test_frames_cut_anywhere_arrive_whole_and_a_torn_one_is_the_end():
    data = b"".join(framing.encode(Message(count=n)) for n in range(3))[:-1]

    async def read_with_asyncio(connection):
        reader, writer = await asyncio.open_connection(sock=connection)
        decoder = framing.Decoder(Message)
        counts = [(await decoder.read(reader)).count for _ in range(2)]
        with pytest.raises(EOFError):
            await decoder.read(reader)
        writer.close()
        return counts

    def read_blocking(connection):
        with framing.Channel(connection, Message) as channel:
            counts = [channel.receive().count for _ in range(2)]
            with pytest.raises(EOFError):
                channel.receive()
        return counts

    def drip(connection):
        with connection:
            for byte in data:
                connection.send(struct.pack("B", byte))

    for read in (read_blocking, lambda connection: asyncio.run(read_with_asyncio(connection))):
        ours, theirs = socket.socketpair()
        threading.Thread(target=drip, args=(theirs,)).start()
        assert read(ours) == [0, 1]


def cause_of(script, timeout=60):
    with SupervisedProcess(Command(["sh", "-c", script])) as process:
        process.wait(timeout)
        return process.stop()


def test_each_way_to_end_is_told_apart():
    assert str(cause_of("echo why; exit 3").error("It")) == "It ended with status 3.\n  why"
    assert str(cause_of("kill -TERM $$").error("It")) == "It died (Terminated)."
    assert isinstance(cause_of("kill -KILL $$").error("It"), Killed)
    assert str(cause_of("sleep 100", 0.01).error("It", waited=0.01)) == "It hung for 0.01 s."


def test_the_orphans_of_a_process_are_stopped():
    orphan = int(cause_of("sleep 100 & echo $!").output)
    assert not (psutil.pid_exists(orphan) and is_alive(psutil.Process(orphan)))


def test_an_idle_launcher_has_succeeded_only_if_its_ranks_finished():
    with SupervisedProcess(Command(["sleep", "100"], is_local_launcher=True)) as launcher:
        assert not launcher.wait(0.05)
        assert launcher.wait(60, ranks_finished=True)
        assert launcher.stop().status == 0


@pytest.mark.parametrize(
    ("version", "pinned"), [("(OpenRTE) 4.1.4", True), ("(Open MPI) 5.0.1", False)]
)
def test_open_mpi_5_is_not_given_the_flag_that_it_refuses(tmp_path, monkeypatch, version, pinned):
    (mpiexec := tmp_path / "mpiexec").write_text(f"#!/bin/sh\necho 'mpiexec {version}'\n")
    mpiexec.chmod(0o755)
    monkeypatch.setenv("SHARDWRIGHT_MPIEXEC", str(mpiexec))
    arguments = mpi.launch(Command(["true"]), 2, tmp_path).arguments
    assert "^tcp" in arguments
    assert ("oob_tcp_if_include" in arguments) == pinned


def test_the_output_thread_sets_its_gpu_before_it_waits(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(rank_process, "_fail", lambda channel, error: None)
    outputs = queue.SimpleQueue()
    outputs.put(SimpleNamespace(wait=lambda: calls.append("wait")))
    rank_process._send_outputs(SimpleNamespace(send=pytest.fail), outputs, gpu=3)
    assert calls == [3, "wait"]
