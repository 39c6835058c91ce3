"""An estimate of a rank's GPU memory. At load the runtime measures the same things."""

from shardwright.backends.registry import backend_of
from shardwright.engines.manifest import Blueprint
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels import footprints
from shardwright.kernels.capture_sizes import graph_sizes
from shardwright.models.blocks import rank_experts, rank_gemms
from shardwright.models.layout import RankLayout
from shardwright.models.shards import weight_bytes
from shardwright.runtime.cache_config import CacheConfig

CUDA_CONTEXT = 600_000_000
"""What the driver takes from a GPU for each process."""

_LIBRARY_WORKSPACES = 700_000_000  # cuBLAS, loaded kernels, the allocator's rounding
_ROUNDING = 2 << 20  # the allocator hands out large blocks in such steps
_CUBLAS = 40 << 20  # its workspace, which the first long step allocates
_GRAPH_BYTES_A_LAYER = 100_000
_NCCL_BUFFERS = 1_000_000_000
_HIDDEN_COPIES = 4  # the step's input, the layer's, a sublayer's output and the sum after it


def fixed_bytes(blueprint: Blueprint, layout: RankLayout) -> dict[str, int]:
    """Everything but the KV cache, at the largest step that the limits allow."""
    limits, batch = blueprint.limits, blueprint.limits.max_batch_size
    logits = _logits_bytes(blueprint, layout) if layout.last else 0
    graphs = len(graph_sizes(batch)) * len(layout.layers) * _GRAPH_BYTES_A_LAYER
    sizes = {
        "weights": sum(weight_bytes(layout, blueprint.scheme).values()),
        "activations": _step_bytes(blueprint, layout, limits.max_batch_tokens),
        "logits": logits + _ROUNDING,
        "sampler": _request_state_bytes(blueprint, layout) + _ROUNDING,
        # The graphs have a pool of their own, for a decoding step of the largest batch.
        "graphs": graphs + _step_bytes(blueprint, layout, batch) + logits + _LIBRARY_WORKSPACES,
        "communication": _NCCL_BUFFERS if blueprint.parallel.ranks > 1 else 0,
    }
    routers = sum(map(footprints.router_extra_bytes, rank_experts(layout, blueprint.scheme)))
    if workspace := routers + backend_of(blueprint).workspace_bytes(blueprint, layout):
        sizes["workspace"] = workspace
    return sizes


def gpu_pages(blueprint: Blueprint, free: int) -> tuple[int, int]:
    """The pages that every rank gets of `free` bytes, and the most bytes that a rank lacks."""
    cache, budget = CacheConfig.of(blueprint), int(free * blueprint.gpu_fraction)
    spare = [(one, budget - sum(fixed_bytes(blueprint, one).values())) for one in blueprint.layouts]
    pages = min(cache.pages_within(*rank) for rank in spare)
    return pages, max(cache.missing_bytes(*rank) for rank in spare)


def peak_features(layout: RankLayout) -> int:
    """The most activations for each token that a mixer or a feed-forward part holds."""
    layers = {layout.spec.layers[layer] for layer in layout.layers}
    return max(one.body.peak_features(layout.tp) for layer in layers for one in layer.sublayers)


def _step_bytes(blueprint: Blueprint, layout: RankLayout, tokens: int) -> int:
    """What the layers hold at their fullest: inside a linear layer, or between two."""
    spec, backend = blueprint.spec, backend_of(blueprint)
    item = ITEM_BYTES[spec.dtype]
    gemms = rank_gemms(layout, blueprint.scheme)
    fullest = tokens * item * peak_features(layout)
    for gemm in set(gemms[:-1] if layout.last else gemms):
        own_input = 0 if gemm.normed else tokens * item * gemm.columns  # else it reads the stream
        fullest = max(fullest, own_input + backend.step_bytes(gemm, blueprint.target, tokens))
    for op in rank_experts(layout, blueprint.scheme):
        shared_output = tokens * item * spec.hidden
        fullest = max(fullest, shared_output + footprints.grouped_bytes(op, tokens))
    cos_sin = 8 * sum(rope.dim for rope in spec.ropes)
    return tokens * (item * _HIDDEN_COPIES * spec.hidden + cos_sin) + fullest + _CUBLAS


def _logits_bytes(blueprint: Blueprint, layout: RankLayout) -> int:
    batch, tp = blueprint.limits.max_batch_size, blueprint.parallel.tp
    head = rank_gemms(layout, blueprint.scheme)[-1]
    # An all-gather leaves all ranks' columns, and then those side by side.
    gathered = 0 if tp == 1 else 2 * tp * head.rows
    product = backend_of(blueprint).step_bytes(head, blueprint.target, batch)
    return product + batch * ITEM_BYTES[head.dtype] * (head.columns + gathered)


def _request_state_bytes(blueprint: Blueprint, layout: RankLayout) -> int:
    """For each request: block tables, rope frequencies, token counts for penalties, and a mask."""
    spec, limits = blueprint.spec, blueprint.limits
    values = limits.sequence_pages * len(CacheConfig.of(blueprint).groups)
    values += sum(rope.dim for rope in spec.ropes)
    if layout.last:
        values += spec.vocab + spec.vocab // 512 + spec.vocab // 32 + 2
    return (limits.max_batch_size + 1) * 4 * values
