"""Time validate on a GPU with Llama-3.1-8B's shapes, and print its errors beside their limits.

python benchmarks/validate_gpu.py WORK [--checkpoint FOLDER] [--schemes none,fp8] [SETTING ...]

WORK gets the store, the engines, and unless it is given, a random checkpoint. With the `store=` and
the other settings of earlier builds, only validate runs. A test that plants a fault in the batched
matmul follows, unless --no-fault.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from measure import SHARDWRIGHT

HERE = Path(__file__).parent
SHOWN = ("kl", "closest_share", "closest", "checked_tokens", "longest_sequence", "decode_steps")


def validate(work, scheme, words):
    run = work / f"run-{scheme}"
    words = [
        *words,
        f"quantize={scheme}",
        "until=validate",
        "force=validate",
        f"hydra.run.dir={run}",
    ]
    done = subprocess.run([*SHARDWRIGHT, *words], capture_output=True, text=True, check=False)
    stages = json.loads((run / "result.json").read_text())["stages"]
    print(f"\n{scheme}:", *(f"{name} {one['seconds']:.1f} s" for name, one in stages.items()))
    stage = stages.get("validate", {})
    if metrics := stage.get("metrics"):
        print(f"  {stage['status']}, with a peak of {stage['peak_rss_bytes'] / 1e9:.2f} GB")
        for name in ("prefill_error", "decode_error", "logit_error"):
            print(f"  {name}: {metrics[name]:.3%}, limit {metrics[f'{name}_limit']:.3%}")
        print(*(f"  {key}: {metrics[key]}" for key in (*SHOWN, "streamed", "faults")), sep="\n")
    if (log := run / "validate.log").exists():
        print(log.read_text()[-2500 if done.returncode else -600 :])
    if done.returncode:
        print(done.stderr[-800:])
    sys.stdout.flush()
    if done.returncode and "The engine is correct" in done.stderr:
        # Random layers amplify any change, so int4 has a KL near 1. Nothing is measured again.
        again = [*(word for word in words if word != "force=validate"), "validate.max_kl=null"]
        done = subprocess.run([*SHARDWRIGHT, *again], capture_output=True, text=True, check=False)
        print(f"With validate.max_kl=null:\n{done.stdout}", flush=True)
    return done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--schemes", default="none,fp8,int4")
    parser.add_argument("--no-fault", action="store_true")
    options = parser.parse_intermixed_args()
    checkpoint = options.checkpoint or options.work / "checkpoint"
    if not checkpoint.exists():
        command = [sys.executable, HERE / "random_checkpoint.py", "llama-3.1-8b", checkpoint]
        subprocess.run(command, check=True)
    words = [f"model.source={checkpoint}", f"store={options.work / 'store'}", *options.settings]
    words = list({word.partition("=")[0]: word for word in words}.values())
    codes = [validate(options.work, scheme, words) for scheme in options.schemes.split(",")]
    if not options.no_fault:
        test = HERE.parent / "tests/test_validation_gpu.py"
        command = [sys.executable, "-m", "pytest", "-n0", "-qs", "--tb=short", test]
        codes.append(subprocess.run(command, check=False).returncode)
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
