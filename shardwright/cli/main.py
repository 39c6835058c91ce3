"""The entry point: it picks the verb, and turns a user's mistake into a message."""

import atexit
import gc
import importlib
import os
import signal
import sys
from typing import NoReturn

from shardwright.cli import VERBS
from shardwright.system.errors import ShardwrightError, describe

_HELP = """\
Turn an LLM checkpoint into validated per-rank inference engines.

  shardwright [RECIPE.yaml] [KEY=VALUE ...] [-m]          run the pipeline; -m sweeps
  shardwright plan [RECIPE.yaml] [KEY=VALUE ...] [--json] its memory and disk, before any work
  shardwright doctor                                      check this machine
  shardwright generate ENGINE "a prompt"                  or: --input REQUESTS.jsonl
  shardwright serve ENGINE [--host H] [--port P]          OpenAI's API over HTTP
  shardwright report DIR ... [--csv F] [--html F]         compare runs
  shardwright rerun RUN_DIR [KEY=VALUE ...]               repeat a run, and compare the weights
  shardwright store list | verify | prune                 manage the cached artifacts

Groups, chosen as quantize=int8:
{groups}

Keys:
{keys}

Ready recipes: {recipes}
`--cfg job` prints the composed config. For example:

  shardwright model.source=HuggingFaceTB/SmolLM2-135M-Instruct quantize=int8 output=engine
"""


def main() -> NoReturn:
    arguments = sys.argv[1:]
    verb = arguments.pop(0) if arguments and arguments[0] in VERBS else "run"
    atexit.register(gc.freeze)  # so that the exit does not search every object for cycles
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if verb in ("run", "plan") and ({"-h", "--help"} & set(arguments) or not sys.argv[1:]):
            print(_help())
            sys.exit(0)
        if arguments == ["--version"]:
            print(importlib.import_module("importlib.metadata").version("shardwright"))
            sys.exit(0)
        sys.exit(importlib.import_module(f"shardwright.cli.{verb}").main(arguments))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ShardwrightError, OSError) as error:
        sys.exit(f"error: {describe(error)}")
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _help() -> str:
    from shardwright.cli import recipes  # it imports Hydra, which generate and serve do without

    groups = recipes.groups()
    keys = [
        f"  {name}: {', '.join(inner)}" if inner else f"  {name}"
        for name, inner in recipes.sections().items()
        if name not in groups or name == "quantize"
    ]
    return _HELP.format(
        groups="\n".join(f"  {name}: {', '.join(options)}" for name, options in groups.items()),
        keys="\n".join(keys),
        recipes=", ".join(recipes.ready()),
    )
