"""How exactly checkpoints that other tools quantized are read, and how their engines match.

python benchmarks/published_formats.py MODEL FOLDER --peer-python VENV/bin/python

The peer needs llmcompressor, nvidia-modelopt and gptqmodel. FOLDER keeps their checkpoints.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import quantizers
import torch
from measure import SHARDWRIGHT, measure
from transformers import AutoModelForCausalLM

from shardwright import Engine
from shardwright.checkpoints import reading, source
from shardwright.checkpoints.convert import open_checkpoint
from shardwright.models.config import Corrections


def weight_error(folder):
    """The largest difference from the tool's weights, relative to each one."""
    ours, theirs = (
        open_checkpoint(source.fetch(str(folder / name), None, None), Corrections("float32")).views
        for name in ("quantized", "floats")
    )
    worst, count = 0.0, 0
    for name, view in ours.items():
        if view.scales:
            found, expected = (
                reading.weights(v[name], range(view.shape[0])) for v in (ours, theirs)
            )
            worst = max(worst, (abs(found - expected) / np.maximum(abs(expected), 1e-30)).max())
            count += 1
    return f"{count} matrices within {worst:.1e}"


def engine_errors(folder, sizes):
    """The largest difference of log-probabilities from transformers' on the tool's weights."""
    model = AutoModelForCausalLM.from_pretrained(folder / "floats", dtype="float32")
    with tempfile.TemporaryDirectory() as work:
        words = [f"model.source={folder}/quantized", "model.dtype=float32", "until=build"]
        words += [f"store={work}/store", f"hydra.run.dir={work}/run", f"output={work}/engine"]
        for tp in sizes:
            measure([*SHARDWRIGHT, *words, f"parallel.tp={tp}", "limits.max_seq_len=128"])
            with Engine.load(f"{work}/engine") as engine:
                ids = engine.tokenizer.encode(quantizers.TEXT.read_text())[:70]
                logits = torch.from_numpy(np.concatenate(list(engine.logits(ids, 4))))
            with torch.inference_mode():
                expected = model(torch.tensor([ids])).logits[0]
            yield f"tp={tp} {(logits.log_softmax(-1) - expected.log_softmax(-1)).abs().max():.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--schemes", nargs="+", default=quantizers.SCHEMES)
    parser.add_argument("--tp", nargs="*", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    for scheme in options.schemes:
        folder = options.folder.resolve() / scheme
        if not (folder / "floats").exists():
            command = [options.peer_python, quantizers.__file__, scheme, options.model, folder]
            subprocess.run(command, check=True, capture_output=True)
        errors = ", ".join(engine_errors(folder, options.tp))
        print(f"{scheme:16} {weight_error(folder)}. Log-probabilities: {errors}", flush=True)


if __name__ == "__main__":
    main()
