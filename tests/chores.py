"""Stages for tests of the framework, which misbehave when a file in the working folder says so."""

import json
import os
import platform
import shutil
import signal
import time
from pathlib import Path

from shardwright import Survey

_BUILT_IN = ("download", "convert", "quantize", "shard", "build", "validate", "benchmark")


def recipe(name="chores.yaml", **stages):
    """Write a recipe of only these stages, with this module beside it."""
    shutil.copy(__file__, "chores.py")
    stages = {key: {"_target_": "chores.work", **body} for key, body in stages.items()}
    Path(name).write_text(json.dumps({"pipeline": {"stages": dict.fromkeys(_BUILT_IN) | stages}}))
    return name


def work(context, name="work", rank_bytes=0):
    """Does what a file named like hold-work-1 says, for that stage and rank."""

    def told(order):
        return Path(f"{order}-{name}-{context.rank}").exists()

    Path(f"began-{name}-{context.rank}").write_text(str(os.getpid()))
    (context.output / "note").write_text(name)
    if told("kill"):
        ballast = b"x" * 100_000_000
        context.report()
        os.kill(os.getpid(), signal.SIGKILL)
        del ballast
    if told("stop"):
        os.kill(os.getpid(), signal.SIGSTOP)
    while told("spin"):
        pass
    while told("compute") and time.process_time() < 4:
        pass
    while told("hold"):
        time.sleep(0.05)
    return {"host": platform.node(), "pid": os.getpid(), "memory": context.memory}


def sized(inputs, memory, name="work", rank_bytes=0):
    return Survey(rank_bytes=rank_bytes)


def timed(inputs, memory, **settings):
    return Survey(alone=True)
