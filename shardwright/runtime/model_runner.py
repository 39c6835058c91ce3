"""What the decoder needs from the runtime: weights, a backend, the KV cache and the collectives."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from shardwright.backends import open_backend
from shardwright.checkpoints import safetensors
from shardwright.engines.manifest import Manifest
from shardwright.kernels.attention import Attention, AttentionMetadata
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import PAGE
from shardwright.kernels.suite import kernels_for
from shardwright.models import blocks
from shardwright.models.decoder import Part
from shardwright.models.layout import RankLayout
from shardwright.models.ops import PagedAttention
from shardwright.models.shards import part_file
from shardwright.runtime.collectives import Collectives
from shardwright.runtime.positions import alibi_biases

_STAGING_BYTES = 64 << 20


class ModelRunner:
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        layout: RankLayout,
        device: torch.device,
        collectives: Collectives,
        pages: int,
    ) -> None:
        spec, limits = manifest.spec, manifest.limits
        self.kernels, self.scheme = kernels_for(device), manifest.scheme
        self.all_reduce, self.all_gather = collectives.all_reduce, collectives.all_gather
        self._folder, self._layout, self._device = folder, layout, device
        self._backend = open_backend(folder, manifest, device)
        self.capturable = self._backend.capturable
        cells = (len(layout.layers), 2, len(layout.kv_heads), pages * PAGE)
        dtype = getattr(torch, limits.cache_dtype(spec))
        self._cache = torch.empty(*cells, spec.head_dim, dtype=dtype, device=device)
        self._scales = None if limits.kv_dtype == "auto" else torch.empty(cells, device=device)
        self._alibi = cache(lambda op: alibi_biases(op, limits.sequence_pages * PAGE).to(device))

    def load(self, part: str) -> Part:
        path = self._folder / part_file(part)
        return _map(path) if self._device.type == "cpu" else _load_on_gpu(path, self._device)

    def bind(self, block: blocks.Block[Tensor]) -> Bound:
        return self._backend.bind(block)

    def attention(
        self, op: PagedAttention[Tensor]
    ) -> Callable[[Tensor, AttentionMetadata], Tensor]:
        own = op.layer - self._layout.layers.start
        scales = None if self._scales is None else self._scales[own]
        alibi = self._alibi(op.alibi) if op.alibi else None
        attention = Attention(
            op.heads,
            self._cache[own],
            scales,
            op.scale,
            op.cache.window,
            alibi,
            op.q_norm,
            op.k_norm,
        )
        return partial(self.kernels.attend, layer=attention)  # type: ignore[call-arg]


def _map(path: Path) -> Part:
    """Only the matrices stay in the file's mapping, which so ends once the kernels let them go."""
    return {
        name: tensor if name.endswith(".weight") and tensor.ndim == 2 else tensor.clone()
        for name, tensor in load_file(path).items()
    }


def _load_on_gpu(path: Path, device: torch.device) -> Part:
    """Read through small pinned buffers, so that the host never holds or maps the file."""
    tensors = {}
    with path.open("rb", buffering=0) as file:
        for name, stored in safetensors.read_header(path).items():
            tensors[name] = torch.empty(
                stored.shape, dtype=getattr(torch, stored.dtype), device=device
            )
            file.seek(stored.offset)
            for chunk in tensors[name].view(-1).view(torch.uint8).split(_STAGING_BYTES):
                staging = torch.empty(len(chunk), dtype=torch.uint8, pin_memory=True)
                file.readinto(staging.numpy().data)
                chunk.copy_(staging, non_blocking=True)
    return tensors
