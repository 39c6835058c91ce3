"""Running a rank on dummy weights, so that every kernel that it will need gets compiled."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from shardwright.backends import triton_cache
from shardwright.backends.registry import backend_of
from shardwright.engines.manifest import Manifest
from shardwright.kernels.capture_sizes import graph_sizes
from shardwright.kernels.experts import BoundExperts
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import RoutedExperts
from shardwright.models.blocks import rank_blocks
from shardwright.models.ops import DenseBlock
from shardwright.models.shards import Shard, rank_parts
from shardwright.runtime.collectives import Collectives
from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.memory_profile import DeviceInfo, dummy_step
from shardwright.runtime.model_runner import ModelRunner
from shardwright.runtime.worker import Worker


def compile_kernels(
    manifest: Manifest, rank: int, folder: Path, scratch: Path, threads: int
) -> int:
    """Put the rank's Triton kernels and their tuning in its folder. Returns their number."""
    # A later rank in the same process finds most kernels in memory, so they share one cache.
    compiled = _caches.setdefault("triton", scratch)
    triton_cache.compile_into(compiled)
    device_info = DeviceInfo.take("cuda", rank, manifest.parallel.ranks)
    layout = manifest.layouts[rank]

    @cache
    def zeros(dtype: str, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device_info.device)

    def dummy_weight(shard: Shard) -> Tensor:
        """All tensors of one shape and dtype are the same tensor."""
        return zeros(shard.dtype, shard.shape)

    parts = rank_parts(layout, manifest.scheme)
    backend_of(manifest).tune(rank_blocks(layout, manifest.scheme, dummy_weight), folder, threads)

    class DummyWeights(ModelRunner):
        def load(self, part: str) -> dict[str, Tensor]:
            return {shard.name: dummy_weight(shard) for shard in parts[part]}

        def dense(self, block: DenseBlock[Tensor]) -> Bound:
            """Binding may copy the weights, so blocks that share them are bound once."""
            key = (block.name, *(id(linear.weight) for linear in block.linears.values()))
            bound[key] = bound.get(key) or super().dense(block)
            return bound[key]

        def experts(self, op: RoutedExperts[Tensor]) -> BoundExperts:
            key = (id(op.up.weight), op.up.format, op.down.format, op.routing)
            routed[key] = routed.get(key) or super().experts(op)
            return routed[key]

    bound: dict[object, Bound] = {}
    routed: dict[object, BoundExperts] = {}
    options = LoadOptions("cuda", cache_pages=2)
    worker = Worker(
        folder, manifest, rank, device_info, _Alone(manifest.parallel.tp), options, DummyWeights
    )
    for count in graph_sizes(manifest.limits.max_batch_tokens):
        worker.launch(dummy_step(count, num_sampled=1, config=worker.cache_config))
    torch.cuda.synchronize()
    return triton_cache.keep(compiled, folder / triton_cache.KERNELS)


_caches: dict[str, Path] = {}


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
