"""Kill tp=2 builds at seeded random moments, and check that each one resumes and leaves nothing.

python benchmarks/kills.py FOLDER --seeds 0:200
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from measure import SHARDWRIGHT

from shardwright.pipelines.staging import StagingDir

# The last two import torch, and cost five times as much.
STAGE_WEIGHTS = {"download": 2, "convert": 2, "quantize": 3, "shard": 5, "build": 3, "validate": 1}
STAGE_WEIGHTS |= {"benchmark": 1}
STAGES = list(STAGE_WEIGHTS)
KILL_MODES = ("command", "child", "child", "everything", "ctrl-c")
CONFIG = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 512,
    "dtype": "float32",
}
SETTINGS = "quantize=int8 parallel.tp=2 device=cpu limits.max_batch_size=2 validate.window=16"
SETTINGS += " limits.max_batch_tokens=32 limits.max_seq_len=32 benchmark.lengths=[[4,4]]"
SETTINGS += " benchmark.batch_sizes=[1] store=store output=engine hydra.run.dir=run"
TIMEOUT_SECONDS = 120


class BuildDir:
    """A folder for one build, with a temporary folder that also marks the build's processes."""

    def __init__(self, folder, model, last):
        self.folder, self.temporary = folder, tempfile.mkdtemp()
        self.command = [*SHARDWRIGHT, f"model.source={model}", f"until={last}", *SETTINGS.split()]
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "store").mkdir(parents=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        send(self.processes(), signal.SIGKILL)
        shutil.rmtree(self.temporary)

    def start(self):
        with (self.folder / "console").open("w") as console:
            return subprocess.Popen(
                self.command,
                cwd=self.folder,
                env=os.environ | {"TMPDIR": self.temporary},
                stdout=console,
                stderr=console,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def finish(self):
        assert self.start().wait(10 * TIMEOUT_SECONDS) == 0, self.console()
        return json.loads((self.folder / "run/result.json").read_text())["stages"]

    def console(self):
        return (self.folder / "console").read_text()

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TMPDIR") == self.temporary]

    def weights(self):
        paths = sorted(self.folder.glob("engine/rank-*/*.safetensors"))
        return {
            f"{path.parent.name}/{path.name}": hashlib.sha256(path.read_bytes()).hexdigest()
            for path in paths
        }

    def finished_stages(self):
        return {path.parts[-3] for path in self.folder.glob(f"store/*/{'?' * 32}/artifact.json")}

    def finished_files(self):
        """Where each weight file that a draft has finished will end up, and when it was written."""
        return {
            draft.with_suffix("") / name: record.mtime_ns
            for draft in self.folder.glob("store/*/*.draft")
            for name, record in StagingDir(draft).finished_files().items()
            if name.endswith(".safetensors")
        }

    def stray_files(self):
        patterns = ("*.draft", "*.lock", "*.use", "*.gate", "*.tmp", ".engine*")
        ours = [path for pattern in patterns for path in self.folder.rglob(pattern)]
        kept = [path for path in ours if path.parent.name != "run"]  # each run has its own folder
        return [*kept, *Path(self.temporary).glob("shardwright-*")]


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def prepare(folder, last):
    """The model and an undisturbed build of it, which later calls with this folder reuse."""
    model, reference = folder / "model", folder / f"reference-{last}.json"
    if not model.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        writer = Path(__file__).with_name("random_checkpoint.py")
        subprocess.run([sys.executable, writer, folder / "config.json", model], check=True)
    if not reference.exists():
        with BuildDir(folder / "reference", model, last) as build:
            seconds = {name: stage["seconds"] for name, stage in build.finish().items()}
            reference.write_text(json.dumps({"seconds": seconds, "weights": build.weights()}))
    return json.loads(reference.read_text())


def interrupt(build, stage, delay, mode, rng):
    """Start the build, and hit it `delay` seconds into a stage. False if it was over by then."""
    run = build.start()
    while run.poll() is None and not (build.folder / "store" / stage).exists():
        time.sleep(0.005)
    time.sleep(delay)
    if run.poll() is not None:
        assert run.returncode == 0, build.console()
        return False
    command = psutil.Process(run.pid)
    children = sorted(command.children(recursive=True), key=lambda child: child.pid)
    if mode == "child":
        send(rng.sample(children, min(1, len(children))), signal.SIGKILL)
    elif mode == "ctrl-c":
        send([command], signal.SIGINT)
    else:
        send([command, *(children if mode == "everything" else ())], signal.SIGKILL)
    return run.wait(TIMEOUT_SECONDS) != 0


def check_resume(build, weights):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while survivors := build.processes():
        assert time.monotonic() < deadline, f"these outlived the run: {survivors}"
        time.sleep(0.05)
    assert "Traceback" not in build.console(), build.console()
    stages, written = build.finished_stages(), build.finished_files()
    result = build.finish()
    assert build.weights() == weights, "the weights differ"
    assert all(result[name]["status"] == "cached" for name in stages), "a stage was repeated"
    assert written == {path: path.stat().st_mtime_ns for path in written}, "a file was repeated"
    assert not build.stray_files(), build.stray_files()
    return len(written)


def trial(folder, reference, seed):
    """One kill and its resume, from a store that has the stages before the chosen one."""
    rng, stages = random.Random(seed), list(reference["seconds"])
    (stage,) = rng.choices(stages, [STAGE_WEIGHTS[name] for name in stages])
    mode, last = rng.choice(KILL_MODES), max(stage, "build", key=STAGES.index)
    while True:  # a kill that comes after the end does not count
        delay = rng.random() * (reference["seconds"][stage] + 0.05)
        with BuildDir(folder / "trial", folder / "model", last) as build:
            for name in STAGES[: STAGES.index(stage)]:
                shutil.copytree(folder / "reference/store" / name, build.folder / "store" / name)
            if interrupt(build, stage, delay, mode, rng):
                hit = next((name for name in STAGES if name not in build.finished_stages()), None)
                hit = hit if hit in STAGES[: STAGES.index(last) + 1] else "publishing"
                return hit, mode, check_resume(build, reference["weights"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model and the builds")
    parser.add_argument("--seeds", default="0:200", metavar="FIRST:END")
    parser.add_argument("--until", choices=STAGES[4:], default="benchmark")
    options = parser.parse_args()
    folder, hits = options.folder.resolve(), Counter()
    reference = prepare(folder, options.until)
    for seed in range(*map(int, options.seeds.split(":"))):
        stage, mode, kept = trial(folder, reference, seed)
        hits[stage] += 1
        print(f"seed {seed:<4}{stage:<11}{mode:<11}resumed, keeping {kept} files", flush=True)
    print(f"{hits.total()} kills resumed to identical weights: {dict(hits)}")


if __name__ == "__main__":
    main()
