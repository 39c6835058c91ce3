"""Build once in an empty store, and set the memory and disk that it took beside the plan's.

python benchmarks/build_memory.py CHECKPOINT parallel.tp=4 memory.host=2GB until=build
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import SHARDWRIGHT, measure


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def main():
    source, *settings = sys.argv[1:]
    with tempfile.TemporaryDirectory(
        dir=Path(source).parent if Path(source).exists() else None
    ) as work:
        words = [f"model.source={source}", f"store={work}/store", *settings]
        plan = json.loads(
            subprocess.run([*SHARDWRIGHT, "plan", *words, "--json"], stdout=subprocess.PIPE).stdout
        )
        usage = measure([*SHARDWRIGHT, *words, f"hydra.run.dir={work}/run"])
        result = json.loads(Path(work, "run/result.json").read_text())
        disk, engine = (
            size_of(f"{work}/store"),
            size_of(result["engine"]) if result["engine"] else 0,
        )
    print(source, *settings)
    for name, stage in result["stages"].items():
        if stage["status"] == "ran":
            planned, peak = plan["stage_host_bytes"][name] / 1e6, stage["peak_rss_bytes"] / 1e6
            print(f"  {name:10} {stage['seconds']:7.1f} s {peak:6.0f} MB, planned {planned:.0f}")
    print(
        f"  tree {usage.tree_bytes / 1e6:.0f} MB, planned {plan['host_bytes'] / 1e6:.0f}", end="; "
    )
    print(f"largest process {usage.process_bytes / 1e6:.0f} MB; {usage.seconds:.1f} s")
    print(f"  disk {disk / 1e9:.3f} GB, planned {plan['disk_bytes'] / 1e9:.3f}", end="; ")
    print(f"engine {engine / 1e9:.3f} GB", flush=True)


if __name__ == "__main__":
    main()
