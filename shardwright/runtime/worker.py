"""One rank of an engine: it runs the steps that it is given."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardwright.engines.folder import rank_folder
from shardwright.engines.manifest import Manifest
from shardwright.kernels.attention import AttentionMetadata, Span
from shardwright.kernels.transfer import Download, upload
from shardwright.models.decoder import Decoder
from shardwright.models.layout import rank_layouts
from shardwright.planning.memory import cache_pages
from shardwright.runtime.collectives import Collectives
from shardwright.runtime.graphs import DecodeGraphs, Outputs
from shardwright.runtime.model_runner import ModelRunner
from shardwright.runtime.request_state import RequestState
from shardwright.runtime.step import LoadOptions, ModelOutput, SchedulerOutput, WorkerInfo
from shardwright.system import resources


@dataclass(frozen=True)
class DeviceInfo:
    """Where a rank runs, and the memory that is free for it there."""

    device: torch.device
    free_bytes: int

    @classmethod
    def take(cls, device: str | None, rank: int, world: int) -> "DeviceInfo":
        """Ranks go round the GPUs. Those on one GPU, or on the host, get equal shares."""
        if device == "cpu":
            return cls(torch.device("cpu"), resources.available_memory() // world)
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(index := rank % gpus)
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        return cls(torch.device("cuda", index), free // len(range(index, world, gpus)))


@dataclass(frozen=True)
class PendingOutput:
    """A step's output, which the device may still be computing."""

    values: Download

    def wait(self) -> ModelOutput:
        return ModelOutput(self.values.wait().numpy())


class Worker:
    @torch.inference_mode()
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        rank: int,
        device_info: DeviceInfo,
        collectives: Collectives,
        options: LoadOptions,
        runner_type: type[ModelRunner] = ModelRunner,
    ) -> None:
        self.layout = layout = rank_layouts(manifest.spec, manifest.parallel)[rank]
        self._device, self._collectives = device_info.device, collectives
        on_gpu, limits = device_info.device.type == "cuda", manifest.limits
        pages = options.cache_pages or cache_pages(manifest, layout, device_info.free_bytes, on_gpu)
        runner = runner_type(folder, manifest, layout, device_info.device, collectives, pages)
        self._sample = runner.kernels.sample
        self._decoder = Decoder(layout, runner, options.resident)
        self._requests = RequestState(layout, limits, device_info.device)
        self._handover = torch.zeros(
            0 if layout.first else limits.max_batch_tokens,
            manifest.spec.hidden,
            dtype=getattr(torch, manifest.spec.dtype),
            device=device_info.device,
        )
        self._graphs = None
        if on_gpu and options.resident and collectives.capturable and runner.capturable:
            self._graphs = DecodeGraphs(
                self._decode, self._requests.padding_index, device_info.device
            )
        name = torch.cuda.get_device_name(device_info.device) if on_gpu else "cpu"
        memory = torch.cuda.memory_reserved(device_info.device) if on_gpu else 0
        self.worker_info = WorkerInfo(pages, on_gpu, name, memory)

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> PendingOutput | None:
        """Queue a step. The last pipeline stage returns its answer, which may not be ready yet."""
        count = step.tokens.shape[1]
        if step.new_requests:
            self._requests.admit(step.new_requests)
        if not self.layout.first:
            self._collectives.receive(self._handover[:count])
        decodes = count == len(step.lengths) and (step.wants_logits or count == len(step.sampled))
        if self._graphs and decodes and self._graphs.covers(count, step.wants_logits):
            result, logits = self._graphs.replay(step.tokens)
            answer = (logits if step.wants_logits and logits is not None else result)[:count]
        else:
            answer = self._run(step)
        if self.layout.last:
            return PendingOutput(Download(answer.float()))
        self._collectives.send(answer)
        return None

    def _run(self, step: SchedulerOutput) -> Tensor:
        ends = step.lengths.cumsum()
        rows = ends - step.lengths
        columns = rows, step.lengths, step.tokens[2, rows], step.tokens[1, rows]
        spans = [Span(*span) for span in np.stack(columns, axis=1).tolist()]
        tokens = upload(torch.from_numpy(step.tokens), self._device)
        hidden, _ = self._forward(tokens, int((step.lengths == 1).sum()), spans)
        if not self.layout.last:
            return hidden
        if step.wants_logits:
            return self._decoder.logits(hidden)
        if not len(step.sampled):
            return torch.empty(0, 2)
        last_rows = upload(torch.from_numpy(ends[step.sampled] - 1), self._device)
        _, positions, req_indices, _ = tokens[:, last_rows].contiguous()
        return self._sample(
            self._decoder.logits(hidden[last_rows]), req_indices, positions, self._requests.sampler
        )

    def _decode(self, tokens: Tensor) -> Outputs:
        """A step of single tokens, with nothing in it that depends on the host."""
        hidden, metadata = self._forward(tokens, tokens.shape[1], [])
        if not self.layout.last:
            return hidden, None
        logits = self._decoder.logits(hidden)
        return self._sample(
            logits, metadata.req_indices, metadata.positions, self._requests.sampler
        ), logits

    def _forward(
        self, tokens: Tensor, num_decodes: int, spans: list[Span]
    ) -> tuple[Tensor, AttentionMetadata]:
        ids, metadata = self._requests.place(tokens, num_decodes, spans)
        hidden = (
            self._decoder.embed(ids, metadata.positions)
            if self.layout.first
            else self._handover[: len(ids)]
        )
        return self._decoder.run_layers(hidden, metadata), metadata


class LocalExecutor:
    """An engine of one rank runs in the caller's process, with no MPI."""

    def __init__(self, engine: Path, manifest: Manifest, options: LoadOptions) -> None:
        self._worker = Worker(
            rank_folder(engine, 0),
            manifest,
            0,
            DeviceInfo.take(options.device, 0, 1),
            Collectives(),
            options,
        )
        self._answers: deque[PendingOutput] = deque()
        self.worker_info = self._worker.worker_info

    def submit(self, replica: int, step: SchedulerOutput) -> None:
        answer = self._worker.launch(step)
        assert answer
        self._answers.append(answer)

    def collect(self) -> tuple[int, ModelOutput]:
        return 0, self._answers.popleft().wait()

    def close(self) -> None:
        vars(self).pop("_worker", None)
        if self.worker_info.device != "cpu":
            torch.cuda.empty_cache()
