"""Our build at tp=2 beside `cp`, transformers and llm-compressor, each ending in a `sync`.

python benchmarks/build_time.py CHECKPOINT --peer-python VENV/bin/python
"""

import argparse
import re
import resource
import statistics
import sys
import tempfile
from pathlib import Path

from measure import SHARDWRIGHT, measure

PEERS = str(Path(__file__).with_name("peers.py"))
SCHEMES = {"int8": "W8A16", "int4": "W4A16", "fp8": "FP8_DYNAMIC"}


def commands(source, work, peer_python):
    def ours(method):
        places = [f"model.source={source}", f"store={work}/store", f"hydra.run.dir={work}/run"]
        return [*SHARDWRIGHT, *places, f"quantize={method}", "parallel.tp=2", "until=build"]

    yield "cp", ["cp", "-rL", "--reflink=never", source, f"{work}/out"]
    yield "shardwright float", ours("none")
    yield "transformers float", [sys.executable, PEERS, "transformers", source, f"{work}/out"]
    for method, scheme in SCHEMES.items():
        yield f"shardwright {method}", ours(method)
        for route in ("oneshot", "model_free") if peer_python else ():
            yield (
                f"llm-compressor {route} {method}",
                [peer_python, PEERS, route, source, f"{work}/out", scheme],
            )


def cpu_seconds():
    """Of the commands that have ended. Other work on the machine changes it less than the time."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--peer-python", help="a Python that has llmcompressor")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--repeat", type=int, default=1, help="the median time is shown")
    options = parser.parse_args()
    source = options.source.resolve()
    for name, _ in commands(source, "", options.peer_python):
        if re.search(options.only, name):
            usages, before = [], cpu_seconds()
            for _ in range(options.repeat):
                with tempfile.TemporaryDirectory(dir=source.parent) as work:
                    usages.append(measure(dict(commands(source, work, options.peer_python))[name]))
            seconds, peak = (
                statistics.median(u.seconds for u in usages),
                max(u.tree_bytes for u in usages),
            )
            cpu = (cpu_seconds() - before) / options.repeat
            print(f"{name:32} {seconds:6.1f} s {cpu:6.1f} CPU s {peak / 1e6:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
