"""What the decoder needs from the runtime: weights, a backend, the KV cache and the collectives."""

import math
import mmap
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardwright.backends.registry import backend_of
from shardwright.checkpoints import safetensors
from shardwright.engines.manifest import Manifest
from shardwright.kernels import experts_cpu
from shardwright.kernels.experts import BoundExperts
from shardwright.kernels.linear import Bound, normalize
from shardwright.kernels.operands import PAGE, RoutedExperts
from shardwright.kernels.suite import kernels_for
from shardwright.models.experts import EXPERT_UP
from shardwright.models.layout import RankLayout
from shardwright.models.mixer_ops import MixerOp
from shardwright.models.ops import DenseBlock
from shardwright.models.shards import part_file
from shardwright.runtime.attention_inputs import alibi_biases
from shardwright.runtime.collectives import Collectives
from shardwright.runtime.kv_cache import KVCache
from shardwright.runtime.mixers import mixer_kernel

_STAGING_BYTES = 64 << 20


class ModelRunner:
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        layout: RankLayout,
        device: torch.device,
        collectives: Collectives,
        kv_cache: KVCache,
    ) -> None:
        self.kernels, self.scheme = kernels_for(device), manifest.scheme
        self.all_reduce, self.all_gather = collectives.all_reduce, collectives.all_gather
        self._folder, self._layout, self._device = folder, layout, device
        self.normalize, self.add_norm = normalize, self.kernels.add_norm
        if device.type == "cuda":
            from shardwright.backends import triton_cache

            triton_cache.prefer(folder / triton_cache.KERNELS)
        self._backend = backend_of(manifest).open(folder, manifest, device)
        self.capturable = self._backend.capturable
        self._kv_cache = kv_cache
        self._mappings = WeakValueDictionary[int, mmap.mmap]()  # by the address of their experts
        length = manifest.limits.sequence_pages * PAGE
        self._alibi = cache(lambda alibi: alibi_biases(alibi, length).to(device))

    def load(self, part: str) -> dict[str, Tensor]:
        path = self._folder / part_file(part)
        if self._device.type != "cpu":
            return _load_on_gpu(path, self._device)
        tensors, mapping = _map(path)
        if (stack := tensors.get(f"{EXPERT_UP}.weight")) is not None:
            self._mappings[stack.data_ptr()] = mapping
        return tensors

    def dense(self, block: DenseBlock[Tensor]) -> Bound:
        return self._backend.bind(block)

    def experts(self, op: RoutedExperts[Tensor]) -> BoundExperts:
        if mapping := self._mappings.get(op.up.weight.data_ptr()):
            # A layer's experts can be larger than memory, so their pages do not stay resident.
            return experts_cpu.bind(op, release=partial(mapping.madvise, mmap.MADV_DONTNEED))
        return self.kernels.bind_experts(op)

    def scale(self, x: Tensor, factor: Tensor | float) -> Tensor:
        return x * factor

    def mixer(self, op: MixerOp[Tensor]) -> Callable[..., Tensor]:
        kernel, layer = mixer_kernel(op, self.kernels, self._layout.spec.ropes, self._alibi)

        def mix(*inputs_and_metadata: object) -> Tensor:
            # Looked up at each call, as the cache is allocated again once its size is known.
            return kernel(*inputs_and_metadata, layer, self._kv_cache.layers[op.layer])

        return mix


def _map(path: Path) -> tuple[dict[str, Tensor], mmap.mmap]:
    """Only matrices stay mapped, so the file is unmapped once the kernels have repacked them."""
    header, tensors = safetensors.read_header(path), {}
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for name, stored in header.items():
        dtype, count = getattr(torch, stored.dtype), math.prod(stored.shape)
        flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=stored.offset)
        is_matrix = name.endswith(".weight") and len(stored.shape) == 2
        tensors[name] = (flat if is_matrix else flat.clone()).view(stored.shape)
    return tensors, mapping


def _load_on_gpu(path: Path, device: torch.device) -> dict[str, Tensor]:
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
