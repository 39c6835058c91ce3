"""Plant faults in an engine, and see whether validate's defaults catch each and say where.

python benchmarks/planted_faults.py [--layers N] [--schemes none,fp8] [--match TEXT] [SETTING ...]

Faults go into SmolLM2-135M, GPT-2, or a small random model that has the feature. Each cell is the
worst error as a multiple of its limit, or "yes" for a check that has none. The setting
validate.window=16 saves time: the text that quality is scored on has no part in these checks.
"""

import argparse
import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import faults
import tiny
from harness import Workshop, play_in_process

from shardwright.validation import measure

LLAMA, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DEFAULTS = ("limits.max_batch_size=256", "limits.max_batch_tokens=8192", "model.dtype=bfloat16")
# Each part is checked on the engine's own input, so one run can lack a bias in each of them.
BIASES = (
    {"attention_norm": "the projection", "out": "the output", "mlp_norm": "the feed-forward"},
    {"qkv": "the projection", "up": "the feed-forward"},
    {"down": "the feed-forward", "final_norm": "the head"},
)


def first_layers(folder, count):
    """SmolLM2 cut short, for a quick run."""
    source = Path(snapshot_download(LLAMA, allow_patterns=["*.json", "model.safetensors"]))
    folder.mkdir()
    for path in filter(Path.is_file, source.iterdir()):
        (folder / path.name).write_bytes(path.read_bytes())
    tiny.edit_json(folder / "config.json", num_hidden_layers=count)

    def is_kept(name):
        return ".layers." not in name or int(name.split(".")[2]) < count

    tiny.edit_weights(
        folder / "model.safetensors", lambda old: {k: v for k, v in old.items() if is_kept(k)}
    )
    return folder


def validated(shop, plant, *words):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        words = (*words, *DEFAULTS, "parallel.tp=2", "until=validate", "force=[convert,validate]")
        return shop.run(*words)


def outcome(fault, record):
    if record.status == "ok":
        return "PUBLISHED"
    if not fault.is_named_in(record.error):
        return "MISPLACED"
    share = record.metrics("validate").get("closest_share", 0)
    return f"{share:.1f}" if share > 1 else "yes"


def missed_biases(shop, *words):
    """Of GPT-2's 73. Dropping many ruins the activations, so one that is missed is tried alone."""

    def unnoticed(parts, layers, files):
        plant = faults.dropped_biases(*parts, part=files)
        record = validated(shop, plant, f"model.source={GPT2}", *words)
        found = "\n".join(record.metrics("validate")["faults"])
        for module, part in parts.items():
            for layer in [None] if module == "final_norm" else layers:
                if not re.search(part if layer is None else f"layer {layer} .*{part}", found):
                    yield layer, module

    return [
        [layer, module]
        for parts in BIASES
        for layer, module in unnoticed(parts, range(12), ".*")
        if layer is None or list(unnoticed({module: parts[module]}, [layer], f"layer-{layer:03}"))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--layers", type=int, help="keep so many of SmolLM2's 30 layers")
    parser.add_argument("--small", action="store_true", help="a random Llama in place of SmolLM2")
    parser.add_argument("--schemes", default="none,int4,fp8")
    parser.add_argument("--match", default="", help="a pattern for the faults' titles")
    options = parser.parse_args()
    schemes, patch, failed = options.schemes.split(","), pytest.MonkeyPatch(), False
    play_in_process(patch)
    patch.setattr(measure, "MOST_FAULTS", 1000)
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        shop = Workshop(Path(work))
        models = {"llama": first_layers(Path("cut"), options.layers) if options.layers else LLAMA}
        if options.small:
            del models["llama"]
        print(f"| Fault | {' | '.join(schemes)} |")
        for title, fault in faults.FAULTS.items():
            if not re.search(options.match, title):
                continue
            if fault.model not in models:
                faults.SMALL_MODELS[fault.model](models.setdefault(fault.model, Path(fault.model)))
            words = (f"model.source={models[fault.model]}", *fault.words, *options.settings)
            records = [validated(shop, fault.plant, *words, f"quantize={one}") for one in schemes]
            cells = [outcome(fault, record) for record in records]
            failed |= any(cell.isupper() for cell in cells)
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
            shown = [one for one, cell in zip(records, cells, strict=True) if cell.isupper()]
            print(*(f"    {one.error}" for one in shown or records[-1:]), sep="\n", flush=True)
        if re.search(options.match, title := "Any one of GPT-2's 73 biases dropped"):
            missed = [missed_biases(shop, f"quantize={one}", *options.settings) for one in schemes]
            failed |= any(missed)
            print(
                f"| {title} | {' | '.join(json.dumps(one) if one else 'yes' for one in missed)} |"
            )
    sys.exit(failed)


if __name__ == "__main__":
    main()
