"""An engine's tokens per second through the public API, prefill included, beside transformers.

python benchmarks/decode.py ENGINE 1,128,128 64,1000,1000 --peer CHECKPOINT
"""

import argparse
import json
import time

import numpy as np

from shardwright import Engine
from shardwright.runtime.benchmark import Case, measure, warm_up


def run_ours(folder, cases, settings):
    started, random = time.perf_counter(), np.random.default_rng(0)
    with Engine.load(folder) as engine:
        engine.generate([[1, 2, 3]], max_tokens=1)
        print(f"first token {time.perf_counter() - started:.1f} s after the load began")
        for case in cases:
            if case.input_tokens < 10_000:
                warm_up(engine, case, random)
            for fields in settings:
                result = measure(engine, case, random, **fields)
                figures = {name: round(value, 3) for name, value in result.items()}
                print("shardwright", figures | fields, flush=True)


def run_transformers(folder, case):
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto").to(device)
    for tokens in (case.output_tokens,) * 2:  # the first is a warm-up
        prompts = torch.randint(
            model.config.vocab_size, (case.batch_size, case.input_tokens), device=device
        )
        started = time.perf_counter()
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        model.generate(
            prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths
        ).cpu()
        rate = case.batch_size * tokens / (time.perf_counter() - started)
    print("transformers", vars(case) | {"tokens_per_second": round(rate, 2)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("cases", nargs="+", metavar="BATCH,INPUT,OUTPUT")
    parser.add_argument(
        "--settings", action="append", help="fields of a request, as JSON: a run for each"
    )
    parser.add_argument("--peer", metavar="CHECKPOINT", help="run the first case in transformers")
    options = parser.parse_args()
    cases = [Case(*map(int, case.split(","))) for case in options.cases]
    run_ours(options.engine, cases, [json.loads(text) for text in options.settings or ["{}"]])
    if options.peer:
        run_transformers(options.peer, cases[0])


if __name__ == "__main__":
    main()
