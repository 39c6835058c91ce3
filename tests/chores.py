"""Stages for tests of the framework, which misbehave when a file in the working folder says so."""

import json
import logging
import os
import platform
import shlex
import shutil
import signal
import time
from pathlib import Path
from urllib.parse import quote

import psutil

from shardwright import Survey

SECRET_CORE = "s3cr3t-of-the-tests"
SECRET = f"""{SECRET_CORE}"; a=b,'c' é\\"""
LEAK = {"_target_": "chores.leak", "settings": {"token": "${oc.env:MY_TOKEN}"}}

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


def leak(context, token, padding=""):
    """Lets a secret out in every way but its own files, then does as `work` does."""
    print("printed", token, json.dumps(token))
    logging.warning("logged %r", token)
    os.system(f"echo child {shlex.quote(token)} >&2")
    context.write_files({"file": lambda path: [path.write_text(str(len(padding))), token]})
    work(context)
    if Path("raise").exists():
        raise ValueError(f"{token} was refused")
    return {token: f"https://me:{quote(token, safe='')}@host", "reversed": token[::-1]}


def leaky_survey(inputs, memory, token):
    raise KeyError(token)


def files_holding(text, *folders):
    paths = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return [path for path in paths if text.encode() in path.read_bytes()]


def commands_holding(text):
    everyone = psutil.process_iter(["cmdline"])
    return [one for one in everyone if text in " ".join(one.info["cmdline"] or ())]


def sized(inputs, memory, name="work", rank_bytes=0):
    return Survey(rank_bytes=rank_bytes)


def timed(inputs, memory, **settings):
    return Survey(alone=True)
