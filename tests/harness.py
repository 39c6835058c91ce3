"""Running builds from tests: through the command line, or quickly inside the test's process."""

import json
import queue
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import numpy as np
import torch

from shardwright import Engine, ShardwrightError
from shardwright.cli import recipes
from shardwright.cli.job import run_job
from shardwright.engines.folder import open_manifest, rank_folder, read_manifest
from shardwright.pipelines import monitor, worker
from shardwright.runtime import mpi_executor
from shardwright.runtime.collectives import Collectives
from shardwright.runtime.memory_profile import DeviceInfo
from shardwright.runtime.worker import Worker
from shardwright.system.errors import describe
from shardwright.validation.samples import DEFAULT_TEXT

CALIBRATION = (f"quantize.calibration={DEFAULT_TEXT}", "quantize.window=64", "quantize.windows=20")


class Workshop:
    def __init__(self, folder, launcher="serial"):
        self.folder, self.launcher, self.runs = folder, launcher, 0

    def run(self, *words):
        """The record of a run on ./model that stops after build, unless `words` say otherwise."""
        usual = ["model.source=model", "until=build", "output=engine", "store=store"]
        usual += [
            "limits.max_batch_size=8",
            "limits.max_batch_tokens=256",
            f"launcher={self.launcher}",
        ]
        keys = {word.partition("=")[0] for word in words}
        invocation = recipes.prepare(
            [*(w for w in usual if w.partition("=")[0] not in keys), *words], False
        )
        with (
            recipes.hydra_errors(),
            hydra.initialize_config_dir(str(recipes.CONF), version_base="1.3"),
        ):
            config = hydra.compose(recipes.CONFIG_NAME, invocation.overrides)
        self.runs += 1
        (logs := self.folder / f"run-{self.runs}").mkdir()
        return run_job(config, logs, invocation.search, "")

    def build(self, *words):
        record = self.run(*words)
        assert record.status == "ok", record.error
        return record

    def engine(self, *words, **options):
        return Engine.load(self.build(*words).engine, **options)

    def refusal(self, *words):
        try:
            record = self.run(*words)
        except ShardwrightError as error:
            return str(error)
        assert record.status == "failed"
        assert not record.engine
        return record.error

    def command(self, *words, **options):
        return subprocess.run(
            self.command_line(*words),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=300,
            **options,
        )

    def command_line(self, *words):
        store = [] if words[0] == "generate" else ["store=store"]
        return [sys.executable, "-P", "-m", "shardwright", *words, *store]

    def last_result(self):
        return json.loads(max(self.folder.glob("outputs/*/*/result.json")).read_text())


def statuses(record):
    return {name: stage.status for name, stage in record.stages.items()}


def weights_of(engine):
    files = open_manifest(Path(engine)).files
    return {name: record.digest for name, record in files.items() if name.endswith(".safetensors")}


def logprobs(engine, tokens, decoded=4):
    return torch.from_numpy(np.concatenate(list(engine.logits(tokens, decoded)))).log_softmax(-1)


def assert_matches(engine, model, tokens=None, tolerance=1e-3):
    """Prefill and decode both give the log-probabilities of a transformers model."""
    vocab = engine.manifest.spec.vocab
    tokens = tokens or np.random.default_rng(1).integers(vocab, size=70).tolist()
    with torch.inference_mode():
        expected = model(torch.tensor([tokens])).logits[0, :, :vocab].float().log_softmax(-1)
    torch.testing.assert_close(logprobs(engine, tokens), expected, atol=tolerance, rtol=0)


def assert_close_when_rounded(engine, model):
    """A last bit can flip an activation's rounding, so the mean difference is what counts."""
    tokens = np.random.default_rng(1).integers(engine.manifest.spec.vocab, size=70).tolist()
    with torch.inference_mode():
        expected = model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)
    assert (logprobs(engine, tokens) - expected).abs().mean() < 5e-2


def play_in_process(monkeypatch):
    monkeypatch.setattr(monitor, "supervise", _run_here)
    monkeypatch.setattr(mpi_executor, "MpiExecutor", ThreadExecutor)


def _run_here(job, command, log):
    try:
        for rank in job.pending:
            worker.run_rank(job, rank)
    except ShardwrightError as error:
        return monitor.Outcome(error=describe(error))
    return monitor.Outcome()


class ThreadCollectives(Collectives):
    capturable = False

    def __init__(self, rank, tp, board, barrier, mail):
        self.rank, self.tp, self.board, self.barrier, self.mail = rank, tp, board, barrier, mail

    def _exchange(self, tensor):
        self.board[self.rank] = tensor
        self.barrier.wait(60)
        first = self.rank - self.rank % self.tp
        shares = self.board[first : first + self.tp]
        self.barrier.wait(60)
        return shares

    def all_reduce(self, partial):
        return torch.stack(self._exchange(partial)).float().sum(0).to(partial)

    def all_gather(self, columns):
        return torch.cat(self._exchange(columns), dim=1)

    def send(self, hidden):
        self.mail[self.rank + self.tp].put(hidden.clone())

    def receive(self, hidden):
        hidden.copy_(self.mail[self.rank].get(timeout=60))


class ThreadExecutor:
    """Each rank is a thread."""

    def __init__(self, engine, parallel, options):
        manifest, self.parallel, tp = options.apply(read_manifest(engine)), parallel, parallel.tp
        board, mail = [None] * parallel.world, [queue.Queue() for _ in range(parallel.world)]
        barriers = [threading.Barrier(tp) for _ in range(parallel.world // tp)]

        def start(rank):
            own, seat = rank % parallel.ranks, DeviceInfo(torch.device(options.device), 1 << 31)
            collectives = ThreadCollectives(rank, tp, board, barriers[rank // tp], mail)
            return Worker(rank_folder(engine, own), manifest, own, seat, collectives, options)

        # On a GPU, loading runs a step, which takes all ranks at once.
        self.threads, self.answers = [ThreadPoolExecutor(1) for _ in board], deque()
        started = [thread.submit(start, rank) for rank, thread in enumerate(self.threads)]
        self.workers = [future.result() for future in started]
        self.worker_info = min(
            (one.worker_info for one in self.workers), key=lambda ready: ready.pages
        )

    def submit(self, replica, step):
        members = range(replica * self.parallel.ranks, (replica + 1) * self.parallel.ranks)
        self.answers.append(
            (replica, [self.threads[n].submit(self.workers[n].launch, step) for n in members])
        )

    def collect(self):
        replica, futures = self.answers.popleft()
        return replica, [future.result() for future in futures][-1].wait()

    def close(self):
        for thread in self.threads:
            thread.shutdown()
