"""Running a rank on dummy weights, so that every kernel that it will need gets compiled."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from shardwright.backends import KERNELS, triton_cache
from shardwright.backends.pytorch import TUNING
from shardwright.engines.manifest import Manifest
from shardwright.kernels.capture_sizes import graph_sizes
from shardwright.kernels.linear import Bound
from shardwright.kernels.tuning import tune
from shardwright.models.blocks import Block, rank_blocks
from shardwright.models.decoder import Part
from shardwright.models.layout import RankLayout, rank_layouts
from shardwright.models.shards import rank_parts
from shardwright.quantization.scheme import Scheme
from shardwright.runtime.collectives import Collectives
from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.memory_profile import DeviceInfo, dummy_step
from shardwright.runtime.model_runner import ModelRunner
from shardwright.runtime.worker import Worker
from shardwright.system.files import write_json


def compile_kernels(
    manifest: Manifest, rank: int, folder: Path, scratch: Path, threads: int
) -> int:
    """Put the rank's Triton kernels and their tuning in its folder. Returns their number."""
    # A later rank in the same process finds most kernels in memory, so they share one cache.
    compiled = _caches.setdefault("triton", scratch)
    triton_cache.compile_into(compiled)
    device_info = DeviceInfo.take("cuda", rank, manifest.parallel.ranks)
    layout = rank_layouts(manifest.spec, manifest.parallel)[rank]
    parts = _dummy_weights(layout, manifest.scheme, device_info.device)
    if manifest.target.backend == "torch":
        layers = [
            (linear, block.residual and linear is block.linears[-1])
            for block in rank_blocks(layout, manifest.scheme, parts)
            for linear in block.linears
        ]
        write_json(folder / TUNING, tune(layers, getattr(torch, manifest.spec.dtype), threads))

    class DummyWeights(ModelRunner):
        def load(self, part: str) -> Part:
            return parts[part]

        def bind(self, block: Block[Tensor]) -> Bound:
            """Binding may copy the weights, so blocks that share them are bound once."""
            key = (block.name, *(id(linear.weight) for linear in block.linears))
            bound[key] = bound.get(key) or super().bind(block)
            return bound[key]

    bound: dict[object, Bound] = {}
    options = LoadOptions("cuda", cache_pages=2)
    worker = Worker(
        folder, manifest, rank, device_info, _Alone(manifest.parallel.tp), options, DummyWeights
    )
    for count in graph_sizes(manifest.limits.max_batch_tokens):
        worker.launch(dummy_step(count, num_sampled=1, config=worker.cache_config))
    torch.cuda.synchronize()
    return triton_cache.keep(compiled, folder / KERNELS)


_caches: dict[str, Path] = {}


def _dummy_weights(layout: RankLayout, scheme: Scheme, device: torch.device) -> dict[str, Part]:
    """Zeros. All tensors of one shape and dtype are the same tensor."""

    @cache
    def zeros(dtype: str, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)

    return {
        part: {shard.name: zeros(shard.dtype, shard.shape) for shard in shards}
        for part, shards in rank_parts(layout, scheme).items()
    }


class _Alone(Collectives):
    """One rank of several, with the shapes of the collectives and none of their traffic."""

    def __init__(self, tp: int) -> None:
        self._tp = tp

    def all_gather(self, columns: Tensor) -> Tensor:
        return columns.repeat(1, self._tp)

    def send(self, hidden: Tensor) -> None:
        pass

    def receive(self, hidden: Tensor) -> None:
        pass
