"""The memory that calibration takes on its device, and whether its activations fit there too."""

import math

from shardwright import hardware
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import ITEM_BYTES, layer_tensors
from shardwright.planning import host, memory

Extent = tuple[int, int]
"""The windows, and the tokens of each."""

_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16384}
_FREED = 120 * host.MB  # blocks that the allocator keeps for reuse
_STAGING = 500 * host.MB  # the blocks that pass through the host, and Triton's compiler


def windows_at_once(length: int, device: str) -> int:
    """It does not depend on the budget, because it decides the last bits of the sums."""
    return max(1, _TOKENS_AT_ONCE[device] // length)


def spills(spec: ModelSpec, extent: Extent, device: str, budget: int) -> bool:
    needed = _working_bytes(spec, extent, device) + activation_bytes(spec, extent, device)
    if device == "cuda":
        return needed > 0.9 * (hardware.free_for_each(1) - memory.CUDA_CONTEXT)
    return _process_bytes(spec) + needed > budget


def host_need(spec: ModelSpec, extent: Extent, device: str, budget: int) -> host.Need:
    if device == "cuda":
        return host.Need(host.torch_process(device) + _STAGING)
    kept = 0 if spills(spec, extent, device, budget) else activation_bytes(spec, extent, device)
    return host.Need(_process_bytes(spec) + _working_bytes(spec, extent, device) + kept)


def activation_bytes(spec: ModelSpec, extent: Extent, device: str) -> int:
    """Both streams at two points of a layer, and what the widest matrix reads."""
    item = ITEM_BYTES[spec.dtype] if device == "cuda" else 4
    return math.prod(extent) * item * ((4 + spec.parallel_residual) * spec.hidden + _widest(spec))


def _process_bytes(spec: ModelSpec) -> int:
    return host.torch_process("cpu") + host.tokenizer_bytes(spec.vocab) + _FREED


def _working_bytes(spec: ModelSpec, extent: Extent, device: str) -> int:
    """A layer in float32, a chunk on its way through, and the solver's copies."""
    layer = sum(math.prod(tensor.shape(spec)) for tensor in layer_tensors(spec, 0))
    tokens = min(extent[0], windows_at_once(extent[1], device)) * extent[1]
    largest = spec.hidden * spec.mlp_width * (1 + spec.gated)
    chunk = tokens * (8 * spec.hidden + 5 * _widest(spec))
    return 4 * (layer + chunk + 4 * largest + 3 * _widest(spec) ** 2)


def _widest(spec: ModelSpec) -> int:
    return max(spec.hidden, spec.mlp_width, spec.heads * spec.head_dim)
