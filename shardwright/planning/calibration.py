"""The memory that calibration takes on its device, and whether its activations fit there too."""

import math

from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.models.blocks import rank_experts, rank_gemms
from shardwright.models.layout import rank_layouts
from shardwright.models.parallel import UNSPLIT, Parallel
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.planning import host, memory
from shardwright.quantization.settings import Settings, windows_at_once
from shardwright.system import hardware

_FREED = 160 * host.MB  # blocks that the allocator keeps for reuse
_STAGING = 500 * host.MB  # the blocks that pass through the host, and Triton's compiler


def spills(spec: ModelSpec, settings: Settings, device: str, budget: int) -> bool:
    """Whether the activations have to wait on disk."""
    needed = _working_bytes(spec, settings, device) + activation_bytes(spec, settings, device)
    if device == "cuda":
        return needed > 0.9 * (hardware.free_for_each(1) - memory.CUDA_CONTEXT)
    return _process_bytes(spec) + needed > budget


def host_need(spec: ModelSpec, settings: Settings, device: str, budget: int) -> host.Need:
    if device == "cuda":
        return host.Need(host.torch_process(device) + host.tokenizer_bytes(spec.vocab) + _STAGING)
    kept = 0 if spills(spec, settings, device, budget) else activation_bytes(spec, settings, device)
    return host.Need(_process_bytes(spec) + _working_bytes(spec, settings, device) + kept)


def activation_bytes(spec: ModelSpec, settings: Settings, device: str) -> int:
    """The float stream at three points of a layer, and a fourth after post-norms.

    Fitting adds the quantized stream, at two points in a parallel layer, and a matrix's input.
    Experts add their input in each stream, their sum in float32, and what one of them computes.
    """
    streams = 4 if any(layer.post_norms for layer in spec.layers) else 3
    features = streams * spec.hidden
    if settings.uses_hessians:
        streams = 2 if any(layer.parallel_residual for layer in spec.layers) else 1
        features += streams * spec.hidden + _matrix_sizes(spec)[0]
    item = ITEM_BYTES[spec.dtype] if device == "cuda" else 4
    token = item * features
    if widths := [layer.experts.width for layer in spec.layers if layer.experts]:
        token += 4 * spec.hidden + item * 2 * (spec.hidden + max(widths))
    return math.prod(settings.extent(spec)) * token


def _process_bytes(spec: ModelSpec) -> int:
    return host.torch_process("cpu") + host.tokenizer_bytes(spec.vocab) + _FREED


def _working_bytes(spec: ModelSpec, settings: Settings, device: str) -> int:
    """In float32: a layer with one expert, a chunk on its way through, and the solver's copies."""
    slices = (spec.layer_slices(layer, UNSPLIT) for layer in range(len(spec.layers)))
    layer = max(sum(math.prod(piece.tensor.member_shape) for piece in own) for own in slices)
    windows, length = settings.extent(spec)
    tokens = min(windows, windows_at_once(length, device)) * length
    widest, largest = _matrix_sizes(spec)
    chunk = tokens * (8 * spec.hidden + 5 * widest)
    hessians = 3 * widest**2 if settings.uses_hessians else 0
    return 4 * (layer + chunk + 4 * largest + hessians)


def _matrix_sizes(spec: ModelSpec) -> tuple[int, int]:
    """Of the layers' fused matrices: the most columns, and the most weights."""
    (layout,) = rank_layouts(spec, Parallel())
    *gemms, _head = rank_gemms(layout, Scheme())
    gemms += [gemm for op in rank_experts(layout, Scheme()) for gemm in op.gemms]
    return max(gemm.columns for gemm in gemms), max(gemm.rows * gemm.columns for gemm in gemms)
