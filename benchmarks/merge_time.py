"""A build at tp=2 with and without a random LoRA on every matrix of the layers, in turns.

python benchmarks/merge_time.py CHECKPOINT --rank 16 --repeat 3
"""

import argparse
import json
import resource
import statistics
import tempfile
from pathlib import Path

import numpy as np
from measure import SHARDWRIGHT, measure

from shardwright.checkpoints import safetensors


def write_adapter(folder, source, rank, dora):
    random, streams = np.random.default_rng(0), []
    for file in source.glob("*.safetensors"):
        for name, stored in safetensors.read_header(file).items():
            if not name.endswith("_proj.weight"):
                continue
            rows, columns = stored.shape
            shapes = {"lora_A.weight": (rank, columns), "lora_B.weight": (rows, rank)}
            for end, shape in (
                shapes | ({"lora_magnitude_vector": (rows,)} if dora else {})
            ).items():
                values = random.standard_normal(shape, np.float32) / 100
                key = f"base_model.model.{name.removesuffix('weight')}{end}"
                streams.append(safetensors.Stream(key, "float32", shape, [values]))
    safetensors.write(folder / "adapter_model.safetensors", streams)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": dora}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def build(source, words):
    with tempfile.TemporaryDirectory(dir=source.parent) as work:
        places = [f"model.source={source}", f"store={work}/store", f"hydra.run.dir={work}/run"]
        before = cpu_seconds()
        usage = measure([*SHARDWRIGHT, *places, "parallel.tp=2", "until=build", *words])
        return usage.seconds, cpu_seconds() - before, usage.tree_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--dora", action="store_true")
    parser.add_argument("--repeat", type=int, default=1, help="the median time is shown")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    source = options.source.resolve()
    with tempfile.TemporaryDirectory() as adapter:
        write_adapter(Path(adapter), source, options.rank, options.dora)
        rows = {"plain": options.set, "merged": [*options.set, f"model.adapter={adapter}"]}
        turns = [[build(source, words) for words in rows.values()] for _ in range(options.repeat)]
    for name, runs in zip(rows, zip(*turns, strict=True), strict=True):
        seconds, cpu, peaks = zip(*runs, strict=True)
        print(
            f"{name:8} {statistics.median(seconds):6.1f} s, {statistics.median(cpu):6.1f} s of CPU,"
            f" {max(peaks) / 1e6:5.0f} MB"
        )


if __name__ == "__main__":
    main()
