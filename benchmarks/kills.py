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
ODDS = {"download": 2, "convert": 2, "quantize": 3, "shard": 5, "build": 3, "validate": 1}
ODDS |= {"benchmark": 1}
STAGES = list(ODDS)
BLOWS = ("command", "child", "child", "everything", "ctrl-c")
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
PATIENCE = 120


class Site:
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
        assert self.start().wait(10 * PATIENCE) == 0, self.console()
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

    def litter(self):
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
        with Site(folder / "reference", model, last) as site:
            seconds = {name: stage["seconds"] for name, stage in site.finish().items()}
            reference.write_text(json.dumps({"seconds": seconds, "weights": site.weights()}))
    return json.loads(reference.read_text())


def strike(site, stage, delay, blow, chance):
    """Start the build, and hit it `delay` seconds into a stage. False if it was over by then."""
    run = site.start()
    while run.poll() is None and not (site.folder / "store" / stage).exists():
        time.sleep(0.005)
    time.sleep(delay)
    if run.poll() is not None:
        assert run.returncode == 0, site.console()
        return False
    command = psutil.Process(run.pid)
    children = sorted(command.children(recursive=True), key=lambda child: child.pid)
    if blow == "child":
        send(chance.sample(children, min(1, len(children))), signal.SIGKILL)
    elif blow == "ctrl-c":
        send([command], signal.SIGINT)
    else:
        send([command, *(children if blow == "everything" else ())], signal.SIGKILL)
    return run.wait(PATIENCE) != 0


def check_resume(site, weights):
    deadline = time.monotonic() + PATIENCE
    while survivors := site.processes():
        assert time.monotonic() < deadline, f"these outlived the run: {survivors}"
        time.sleep(0.05)
    assert "Traceback" not in site.console(), site.console()
    stages, written = site.finished_stages(), site.finished_files()
    result = site.finish()
    assert site.weights() == weights, "the weights differ"
    assert all(result[name]["status"] == "cached" for name in stages), "a stage was repeated"
    assert written == {path: path.stat().st_mtime_ns for path in written}, "a file was repeated"
    assert not site.litter(), site.litter()
    return len(written)


def trial(folder, reference, seed):
    """One kill and its resume, from a store that has the stages before the chosen one."""
    chance, stages = random.Random(seed), list(reference["seconds"])
    (stage,) = chance.choices(stages, [ODDS[name] for name in stages])
    blow, last = chance.choice(BLOWS), max(stage, "build", key=STAGES.index)
    while True:  # a blow that misses does not count
        delay = chance.random() * (reference["seconds"][stage] + 0.05)
        with Site(folder / "trial", folder / "model", last) as site:
            for name in STAGES[: STAGES.index(stage)]:
                shutil.copytree(folder / "reference/store" / name, site.folder / "store" / name)
            if strike(site, stage, delay, blow, chance):
                hit = next((name for name in STAGES if name not in site.finished_stages()), None)
                hit = hit if hit in STAGES[: STAGES.index(last) + 1] else "publishing"
                return hit, blow, check_resume(site, reference["weights"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model and the builds")
    parser.add_argument("--seeds", default="0:200", metavar="FIRST:END")
    parser.add_argument("--until", choices=STAGES[4:], default="benchmark")
    options = parser.parse_args()
    folder, hits = options.folder.resolve(), Counter()
    reference = prepare(folder, options.until)
    for seed in range(*map(int, options.seeds.split(":"))):
        stage, blow, kept = trial(folder, reference, seed)
        hits[stage] += 1
        print(f"seed {seed:<4}{stage:<11}{blow:<11}resumed, keeping {kept} files", flush=True)
    print(f"{hits.total()} kills resumed to identical weights: {dict(hits)}")


if __name__ == "__main__":
    main()
