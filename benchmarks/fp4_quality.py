"""Our calibrated FP4 beside llm-compressor's weight-only one, both scored by transformers.

python benchmarks/fp4_quality.py MODEL CALIBRATION.txt TEST.txt FOLDER --peer-python VENV/bin/python
"""

import argparse
import subprocess
from pathlib import Path

import quantizers
import torch
from measure import SHARDWRIGHT, measure
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, WINDOW = 16, 512


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.compressor.decompress_model(model)  # to bfloat16, which holds ours exactly
        for module in model.modules():
            module.quantization_enabled = False
    return torch.nn.Module.float(model)


@torch.inference_mode()
def score(source, folders, text):
    ids = AutoTokenizer.from_pretrained(source)(text[:100_000], return_tensors="pt").input_ids
    models = {name: load(folder) for name, folder in {"float": source, **folders}.items()}
    sums = {name: torch.zeros(3) for name in models}
    for window in ids[0, : WINDOWS * WINDOW].view(WINDOWS, WINDOW):
        logprobs = {
            name: one(window[None]).logits[0, :-1].log_softmax(-1) for name, one in models.items()
        }
        exact = logprobs["float"]
        for name, found in logprobs.items():
            loss = -found.gather(1, window[1:, None]).mean()
            kl = (exact.exp() * (exact - found)).sum(-1).mean()
            agreement = (exact.argmax(-1) == found.argmax(-1)).float().mean()
            sums[name] += torch.stack([loss, kl, agreement]) / WINDOWS
    for name, (loss, kl, agreement) in sums.items():
        print(f"{name:16} perplexity {loss.exp():.2f}  KL {kl:.4f}  top-1 {agreement:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("calibration", "test", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--peer-python", required=True, help="a Python that has llmcompressor")
    parser.add_argument("--format", choices=("nvfp4", "mxfp4"), default="nvfp4")
    options = parser.parse_args()
    work, scheme = options.folder.resolve(), f"{options.format.upper()}A16"
    if not (work / scheme / "floats").exists():
        command = [options.peer_python, quantizers.__file__, scheme, options.model, work / scheme]
        subprocess.run(command, check=True, capture_output=True)
    words = [f"model.source={options.model}", "model.dtype=float32", f"quantize={options.format}"]
    words += [f"quantize.calibration={options.calibration}", "pipeline=export"]
    words += [f"store={work}/store", f"hydra.run.dir={work}/run", f"output={work}/ours"]
    print(f"calibrated in {measure([*SHARDWRIGHT, *words]).tree_bytes / 1e6:.0f} MB")
    folders = {"llm-compressor": work / scheme / "floats", "ours": work / "ours"}
    score(options.model, folders, options.test.read_text())


if __name__ == "__main__":
    main()
