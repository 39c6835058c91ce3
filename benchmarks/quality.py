"""What each scheme loses, and what it costs to make. In float32, with groups of 64.

python benchmarks/quality.py MODEL CALIBRATION.txt TEST.txt int4 gptq limits.kv_dtype=fp8
"""

import argparse
import json
import tempfile
from pathlib import Path

from build_time import PEERS
from measure import SHARDWRIGHT, measure

from shardwright.engines.folder import TOKENIZER, read_manifest
from shardwright.quantization.settings import Settings
from shardwright.tokenization import datasets
from shardwright.tokenization.tokenizer import load_tokenizer


def run_ours(options, row, work):
    words = [f"model.source={options.model}", "model.dtype=float32", f"store={work}/store"]
    words += [f"quantize.calibration={options.calibration}", f"quantize.windows={options.windows}"]
    words += ["quantize.group_size=64", row if "=" in row else f"quantize={row}"]
    words += [f"validate.text={options.test}", f"hydra.run.dir={work}/run", *options.set]
    usage = measure([*SHARDWRIGHT, *words, "until=build"])
    measure([*SHARDWRIGHT, *words, "until=validate"])
    result = json.loads(Path(work, "run/result.json").read_text())
    quality, stages = result["stages"]["validate"]["metrics"], result["stages"]
    size = sum(rank["bytes"] for rank in stages["shard"]["metrics"]["ranks"])
    print(
        f"{row:22} perplexity {quality['perplexity']:.2f} of {quality['reference_perplexity']:.2f}"
        f"  KL {quality['kl']:.4f}  top-1 {quality['top1_agreement']:.1%}  {size / 1e6:.0f} MB"
        f"  built in {usage.seconds:.1f} s and {usage.tree_bytes / 1e6:.0f} MB",
        flush=True,
    )
    return Path(result["engine"])


def run_peer(options, method, engine, work):
    """On the windows that ours had."""
    manifest = read_manifest(engine)
    settings = Settings(method, calibration=options.calibration, windows=options.windows)
    tokenizer = load_tokenizer(engine / TOKENIZER, manifest.tokenizer)
    windows = Path(work, "windows.json")
    data = datasets.Dataset.locate(options.calibration, "quantize.calibration")
    count, length = settings.extent(manifest.spec)
    ids = data.spread_windows(tokenizer, vocab=manifest.spec.vocab, count=count, length=length)
    windows.write_text(json.dumps(ids))
    target = options.keep or f"{work}/peer"
    usage = measure(
        [options.peer_python, PEERS, "calibrate", options.model, target, method, windows]
    )
    print(f"llm-compressor {method}: {usage.seconds:.1f} s and {usage.tree_bytes / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration", "test"):
        parser.add_argument(name)
    parser.add_argument("rows", nargs="+", help="an option of `quantize`, or one KEY=VALUE")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--peer-python", help="a Python that has llmcompressor, for gptq and awq")
    parser.add_argument("--keep", metavar="FOLDER", help="for the peer's checkpoint")
    options = parser.parse_args()
    for row in options.rows:
        with tempfile.TemporaryDirectory() as work:
            engine = run_ours(options, row, work)
            if options.peer_python and row in ("gptq", "awq"):
                run_peer(options, row, engine, work)


if __name__ == "__main__":
    main()
