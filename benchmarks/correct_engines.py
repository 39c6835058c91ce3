"""Validate correct engines, and print how near each comes to a limit. None may be refused.

python benchmarks/correct_engines.py [--seeds 5] [--sample N] [--families llama,gpt2]
python benchmarks/correct_engines.py --model openai-community/gpt2

Tiny random models of every family are built in every scheme and layout, with dtypes in turn. With
--sample, each family and seed takes only so many of those cases, and the next takes the next ones.
With --model, a real model is built in each dtype.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import tiny
from harness import CALIBRATION, Workshop, play_in_process

METHODS = ("none", "int8", "int4", "fp8", "fp8-block", "nvfp4", "mxfp4")
SCHEMES = (
    *((f"quantize={method}",) for method in METHODS),
    *((f"quantize={method}", *CALIBRATION) for method in ("gptq", "awq", "smoothquant")),
    ("limits.kv_dtype=int8",),
    ("limits.kv_dtype=fp8",),
    ("quantize=int4", "quantize.head=true"),
)
LAYOUTS = ("parallel.tp=1", "parallel.tp=2", "parallel.pp=2")
DTYPES = ("bfloat16", "float16", "bfloat16", "float32")


@contextlib.contextmanager
def workshop():
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        yield Workshop(Path(work))


def check(shop, name, words):
    """The share of its limit that the nearest check takes, or None if the engine was refused."""
    record = shop.run("until=validate", *words)
    metrics = record.metrics("validate")
    shown = " ".join(word for word in words if word not in CALIBRATION)
    share = metrics.get("closest_share", 0)
    print(f"{share:.2f} {name} {shown}: {record.error or metrics['closest']}", flush=True)
    return None if record.error else share


def tiny_models(families, seeds, sample):
    # The counts have no common factor, so every combination comes once before any comes again.
    cases = zip(*map(itertools.cycle, (SCHEMES, LAYOUTS, DTYPES)), strict=True)
    for seed, family in itertools.product(range(seeds), families):
        with workshop() as shop, pytest.MonkeyPatch.context() as patch:
            seeding = torch.manual_seed
            patch.setattr(torch, "manual_seed", lambda _, s=seed, f=seeding: f(s))
            tiny.save(family, Path("model"), tokenizer=True)
            tiny.edit_json(Path("model/config.json"), tokenizer_class="PreTrainedTokenizerFast")
            for scheme, layout, dtype in itertools.islice(cases, sample):
                words = (*scheme, layout, f"model.dtype={dtype}", "validate.window=64")
                yield check(shop, f"{family} seed {seed}", words)


def real_model(name):
    for dtype in dict.fromkeys(DTYPES):
        with workshop() as shop:
            limits = ("limits.max_batch_size=256", "limits.max_batch_tokens=8192")
            yield check(shop, "", (f"model.source={name}", f"model.dtype={dtype}", *limits))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--sample", type=int, default=len(SCHEMES) * len(LAYOUTS))
    parser.add_argument("--families", default=",".join([*tiny.CONFIGS, *tiny.RECENT]))
    parser.add_argument("--model")
    options = parser.parse_args()
    play_in_process(pytest.MonkeyPatch())
    if options.model:
        shares = list(real_model(options.model))
    else:
        shares = list(tiny_models(options.families.split(","), options.seeds, options.sample))
    passed = [share for share in shares if share is not None]
    print(f"{len(passed)} of {len(shares)} passed, the nearest at {max(passed):.2f} of its limit")
    sys.exit(len(passed) < len(shares))


if __name__ == "__main__":
    main()
