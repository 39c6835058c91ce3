"""The memory that calibration takes on its device, and whether its activations fit there too."""

import math

from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import layer_tensors
from shardwright.planning import host, memory
from shardwright.quantization.scheme import Scheme
from shardwright.quantization.settings import Settings
from shardwright.system import hardware

_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16384}
_FREED = 160 * host.MB  # blocks that the allocator keeps for reuse
_STAGING = 500 * host.MB  # the blocks that pass through the host, and Triton's compiler


def windows_at_once(length: int, device: str) -> int:
    """It does not depend on the budget, because it decides the last bits of the sums."""
    return max(1, _TOKENS_AT_ONCE[device] // length)


def spills(spec: ModelSpec, settings: Settings, device: str, budget: int) -> bool:
    needed = _working_bytes(spec, settings, device) + activation_bytes(spec, settings, device)
    if device == "cuda":
        return needed > 0.9 * (hardware.free_for_each(1) - memory.CUDA_CONTEXT)
    return _process_bytes(spec) + needed > budget


def host_need(spec: ModelSpec, settings: Settings, device: str, budget: int) -> host.Need:
    if device == "cuda":
        return host.Need(host.torch_process(device) + _STAGING)
    kept = 0 if spills(spec, settings, device, budget) else activation_bytes(spec, settings, device)
    return host.Need(_process_bytes(spec) + _working_bytes(spec, settings, device) + kept)


def activation_bytes(spec: ModelSpec, settings: Settings, device: str) -> int:
    """The float stream at three points of a layer. Fitting adds ours, and a matrix's input."""
    item = ITEM_BYTES[spec.dtype] if device == "cuda" else 4
    ours = (1 + spec.parallel_residual) * spec.hidden + _widest(spec)
    return math.prod(settings.extent(spec)) * item * (3 * spec.hidden + ours * _is_fitted(settings))


def _process_bytes(spec: ModelSpec) -> int:
    return host.torch_process("cpu") + host.tokenizer_bytes(spec.vocab) + _FREED


def _working_bytes(spec: ModelSpec, settings: Settings, device: str) -> int:
    """A layer in float32, a chunk on its way through, and the solver's copies."""
    layer = sum(math.prod(tensor.shape(spec)) for tensor in layer_tensors(spec, 0))
    windows, length = settings.extent(spec)
    tokens = min(windows, windows_at_once(length, device)) * length
    largest = spec.hidden * spec.mlp_width * (1 + spec.gated)
    chunk = tokens * (8 * spec.hidden + 5 * _widest(spec))
    return 4 * (layer + chunk + 4 * largest + 3 * _widest(spec) ** 2 * _is_fitted(settings))


def _is_fitted(settings: Settings) -> bool:
    return not Scheme(settings.method).quantizes_activations


def _widest(spec: ModelSpec) -> int:
    return max(spec.hidden, spec.mlp_width, spec.heads * spec.head_dim)
