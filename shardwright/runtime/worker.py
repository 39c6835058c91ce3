"""One rank of an engine: it runs the steps that it is given."""

from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardwright.engines.folder import rank_folder
from shardwright.engines.manifest import Manifest
from shardwright.formats.floats import Array
from shardwright.kernels import registry
from shardwright.kernels.attention import Span
from shardwright.kernels.transfer import Download, upload, upload_values
from shardwright.models.decoder import Decoder
from shardwright.models.layout import rank_layouts
from shardwright.runtime import memory_profile
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.collectives import Collectives
from shardwright.runtime.graphs import Decode, DecodeGraphs
from shardwright.runtime.kv_cache import KVCache
from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.memory_profile import DeviceInfo
from shardwright.runtime.model_runner import ModelRunner
from shardwright.runtime.request_state import RequestState
from shardwright.runtime.sampler import PendingOutput, Sampler
from shardwright.runtime.step import ModelOutput, SchedulerOutput, WorkerInfo
from shardwright.runtime.tracing import TracingDecoder

_GRAPH_BYTES_A_LAYER = 100_000  # that the driver takes for a captured graph, outside torch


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
        self.layout = rank_layouts(manifest.spec, manifest.parallel)[rank]
        self.cache_config = CacheConfig.of(manifest)
        self._manifest, self._collectives = manifest, collectives
        self._device = device = device_info.device
        on_gpu = device.type == "cuda"
        capability = torch.cuda.get_device_capability(device) if on_gpu else None
        registry.check_kv_dtype(manifest.limits.kv_dtype, capability)
        self._reserved_before = torch.cuda.memory_reserved(device) if on_gpu else 0
        self._graphs: DecodeGraphs | None = None
        self._awaiting_masks: tuple[SchedulerOutput, Tensor] | None = None
        self._kv_cache = kv_cache = KVCache(self.cache_config, self.layout, device)
        with memory_profile.out_of_memory_explained(device_info):
            runner = runner_type(folder, manifest, self.layout, device, collectives, kv_cache)
            self._load(runner, options)
            kv_cache.allocate(pages=1)  # the null block, for dummy steps
            graphs = self._new_graphs() if options.resident and runner.capturable else None
            graph_bytes = self._warm_up(graphs) if graphs else 0
            if options.cache_pages:
                pages, measured_bytes = options.cache_pages, 0
            elif on_gpu:
                pages, measured_bytes = self._size_gpu_cache(device_info, graph_bytes)
            else:
                pages, measured_bytes = self._size_host_cache(device_info, folder), 0
            kv_cache.allocate(pages)
            if graphs:
                graphs.capture(self._decode())
                self._graphs = graphs
        self.worker_info = WorkerInfo(
            pages=pages,
            runs_ahead=on_gpu,
            device=torch.cuda.get_device_name(device) if on_gpu else "cpu",
            memory_bytes=torch.cuda.memory_reserved(device) if on_gpu else 0,
            measured_bytes=measured_bytes,
        )

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> PendingOutput | None:
        """Queue a step. The last pipeline stage returns its output, which may not be ready yet."""
        if step.token_masks is not None:
            return self._finish_with_masks(step.token_masks) if self.layout.last else None
        count = step.tokens.shape[1]
        if step.new_requests:
            self._requests.add(step.new_requests)
        if step.state_copies:
            self._kv_cache.copy_states(step.state_copies)
        if not self.layout.first:
            self._collectives.receive(self._received[:count])
        if self._tracer:
            self._tracer.begin_step(step.trace)
        graphs = self._graphs_for(step)
        hidden = graphs.run_layers(step.tokens) if graphs else self._run_eagerly(step)
        if step.awaits_masks and self.layout.last:
            self._awaiting_masks = step, hidden
            return PendingOutput()
        return self._finish(step, hidden, graphs)

    def _graphs_for(self, step: SchedulerOutput) -> DecodeGraphs | None:
        # A graph samples for every row, so a prompt's lone token that gets no sample cannot use it.
        count = step.tokens.shape[1]
        decodes = count == len(step.lengths) and (step.returns_logits or count == len(step.sampled))
        return self._graphs if decodes else None

    def _finish_with_masks(self, token_masks: Array) -> PendingOutput | None:
        assert self._awaiting_masks
        (step, hidden), self._awaiting_masks = self._awaiting_masks, None
        with self._sampler.masked(token_masks):
            return self._finish(step, hidden, self._graphs_for(step))

    def _finish(
        self, step: SchedulerOutput, hidden: Tensor, graphs: DecodeGraphs | None
    ) -> PendingOutput | None:
        """All that follows the layers. `graphs` is what ran them, unless they ran eagerly."""
        count, output = step.tokens.shape[1], None
        if not self.layout.last:
            self._collectives.send(hidden[:count])
        elif step.returns_logits:
            output = PendingOutput(logits=Download(self._decoder.logits(hidden[:count]).float()))
        elif graphs and step.logits_request is None:
            output = PendingOutput(sampled=Download(graphs.sample(count)))
        else:
            output = self._sample_eagerly(step, hidden)
        if graphs and self._tracer:
            self._tracer.save_replayed()
        return output

    def _load(self, runner: ModelRunner, options: LoadOptions) -> None:
        spec, limits = self._manifest.spec, self._manifest.limits
        self._tracer = None
        if options.traced:
            self._tracer = TracingDecoder(self.layout, runner, options.resident)
        self._decoder = self._tracer or Decoder(self.layout, runner, options.resident)
        self._requests = RequestState(self.layout, self.cache_config, self._device)
        self._sampler = Sampler(self._decoder.logits, runner.kernels.sample, self._requests.sampler)
        self._received = torch.zeros(
            0 if self.layout.first else limits.max_batch_tokens,
            spec.hidden,
            dtype=getattr(torch, spec.dtype),
            device=self._device,
        )

    def _new_graphs(self) -> DecodeGraphs | None:
        if self._device.type != "cuda" or not self._collectives.capturable:
            return None
        max_batch_size = self._manifest.limits.max_batch_size
        return DecodeGraphs(max_batch_size, len(self.cache_config.groups), self._device)

    def _size_host_cache(self, info: DeviceInfo, folder: Path) -> int:
        weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        pages = memory_profile.host_pages(self.cache_config, self.layout, info, weights)
        return self._collectives.all_min(pages)

    def _size_gpu_cache(self, info: DeviceInfo, graph_bytes: int) -> tuple[int, int]:
        """Run the largest step. Returns the cache's pages, and the measured bytes of all else."""
        config, limits = self.cache_config, self._manifest.limits
        tokens = min(limits.max_batch_tokens, limits.max_batch_size * limits.max_seq_len)
        largest = memory_profile.dummy_step(tokens, limits.max_batch_size, config)
        reserve = graph_bytes + memory_profile.transient_bytes(lambda: self.launch(largest))
        measured = torch.cuda.memory_reserved(self._device) - self._reserved_before + reserve
        self._collectives.all_min(0)  # ranks that share the GPU have all loaded and measured
        fraction = self._manifest.gpu_fraction
        pages = memory_profile.gpu_pages(config, self.layout, info, fraction, reserve)
        return self._collectives.all_min(pages), measured

    def _warm_up(self, graphs: DecodeGraphs) -> int:
        """Returns the memory that they will take: a pool of their own, and each one's output."""
        pool = memory_profile.transient_bytes(lambda: graphs.warm_up(self._decode()))
        outputs = sum(graphs.sizes) * self._manifest.spec.hidden * self._received.itemsize
        return pool + outputs + len(graphs.sizes) * len(self.layout.layers) * _GRAPH_BYTES_A_LAYER

    def _run_eagerly(self, step: SchedulerOutput) -> Tensor:
        rows = step.lengths.cumsum() - step.lengths
        columns = rows, step.lengths, step.tokens[2, rows], step.tokens[1, rows]
        spans = [Span(*span) for span in np.stack(columns, axis=1).tolist()]
        tokens = upload(torch.from_numpy(step.tokens), self._device)
        return self._forward(tokens, int((step.lengths == 1).sum()), spans)

    def _sample_eagerly(self, step: SchedulerOutput, hidden: Tensor) -> PendingOutput:
        request, sampled, prompt = step.logits_request, None, None
        if len(step.sampled):
            last = step.lengths.cumsum()[step.sampled] - 1
            columns = [last, step.tokens[1, last], step.tokens[2, last]]
            rows, positions, req_indices = upload_values(columns, np.int32, self._device)
            if request is None:
                sampled = self._sampler.sample(hidden[rows], req_indices, positions)
            else:
                sampled = self._sampler.sample_with(request, hidden[rows], req_indices, positions)
        if request and request.prompt_rows:
            prompt = Download(self._sampler.score_prompts(request, hidden))
        return PendingOutput(None if sampled is None else Download(sampled), prompt)

    def _decode(self) -> Decode:
        def run_layers(tokens: Tensor) -> Tensor:
            return self._forward(tokens, tokens.shape[1], [])

        def sample(tokens: Tensor, hidden: Tensor) -> Tensor:
            _, positions, req_indices = tokens[:3]
            return self._sampler.sample(hidden, req_indices, positions)

        return Decode(run_layers, sample if self.layout.last else None)

    def _forward(self, tokens: Tensor, num_decodes: int, spans: list[Span]) -> Tensor:
        ids, metadata = self._requests.prepare_inputs(tokens, num_decodes, spans)
        if self.layout.first:
            hidden = self._decoder.embed(ids, metadata.positions)
        else:
            hidden = self._received[: len(ids)]
        return self._decoder.run_layers(hidden, metadata)


class LocalExecutor:
    """An engine of one rank runs in the caller's process, with no MPI."""

    def __init__(self, engine: Path, manifest: Manifest, options: LoadOptions) -> None:
        device_info = DeviceInfo.take(options.device, rank=0, world=1)
        self._worker = Worker(
            rank_folder(engine, 0), manifest, 0, device_info, Collectives(), options
        )
        self._outputs: deque[PendingOutput] = deque()
        self.worker_info = self._worker.worker_info

    def submit(self, replica: int, step: SchedulerOutput) -> None:
        output = self._worker.launch(step)
        assert output
        self._outputs.append(output)

    def collect(self) -> tuple[int, ModelOutput]:
        return 0, self._outputs.popleft().wait()

    def close(self) -> None:
        vars(self).pop("_worker", None)
        if self.worker_info.device != "cpu":
            torch.cuda.empty_cache()
