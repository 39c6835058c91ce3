"""A rank's device memory. `plan` reports this estimate, and the runtime measures it at load."""

from dataclasses import dataclass

from shardwright.backends.tensorrt import workspace
from shardwright.engines.manifest import Blueprint, Manifest, Target
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.capture_sizes import graph_sizes
from shardwright.models.layout import RankLayout
from shardwright.models.shards import rank_parts
from shardwright.runtime.cache_config import CacheConfig

CUDA_CONTEXT = 600_000_000
"""What the driver takes from a GPU for each process."""

_LIBRARY_WORKSPACES = 700_000_000  # cuBLAS, loaded kernels, the allocator's rounding
_ROUNDING = 2 << 20  # the allocator hands out large blocks in such steps
_CUBLAS = 40 << 20  # its workspace, which the first long step allocates
_GRAPH_BYTES_A_LAYER = 100_000
_NCCL_BUFFERS = 1_000_000_000


@dataclass(frozen=True)
class Proposal(Blueprint):
    """An engine that is not built yet, and what it would be built for."""

    target: Target


def tensorrt_target(blueprint: Blueprint) -> Target | None:
    aimed = blueprint.target if isinstance(blueprint, Proposal | Manifest) else None
    return aimed if aimed and aimed.backend == "tensorrt" else None


def weight_bytes(blueprint: Blueprint, layout: RankLayout) -> dict[str, int]:
    parts = rank_parts(layout, blueprint.scheme)
    return {part: sum(shard.nbytes for shard in shards) for part, shards in parts.items()}


def fixed_bytes(blueprint: Blueprint, layout: RankLayout) -> dict[str, int]:
    """Everything but the KV cache, at the largest step that the limits allow."""
    spec, limits, parallel = blueprint.spec, blueprint.limits, blueprint.parallel
    item, batch = ITEM_BYTES[spec.dtype], limits.max_batch_size
    plans = {}
    if tensorrt_target(blueprint):
        plans = {"workspace": workspace.rank_bytes(blueprint, layout)}
    # Gathering leaves the rank's own columns, all ranks' columns, and those side by side.
    copies = 1 if parallel.tp == 1 else 1 + 2 * parallel.tp
    logits = batch * item * (len(layout.vocab) * copies + spec.hidden)
    if blueprint.scheme.head:  # it may be expanded to floats, or give its product as int32
        logits += len(layout.vocab) * max(item * spec.hidden, 4 * batch)
    logits *= layout.last
    block_tables = len(CacheConfig.of(blueprint).groups) * limits.sequence_pages
    row = layout.last * (spec.vocab + spec.vocab // 512) + block_tables + spec.head_dim
    graphs = len(graph_sizes(batch)) * len(layout.layers) * _GRAPH_BYTES_A_LAYER
    return {
        "weights": sum(weight_bytes(blueprint, layout).values()),
        "activations": _step_bytes(blueprint, layout, limits.max_batch_tokens),
        "logits": logits + _ROUNDING,
        "sampler": (batch + 1) * 4 * row + _ROUNDING,
        # The graphs have a pool of their own, for a decoding step of the largest batch.
        "graphs": graphs + _step_bytes(blueprint, layout, batch) + logits + _LIBRARY_WORKSPACES,
        "communication": _NCCL_BUFFERS * (parallel.ranks > 1),
        **plans,
    }


def _step_bytes(blueprint: Blueprint, layout: RankLayout, tokens: int) -> int:
    """What a layer holds at its fullest."""
    spec, scheme, item = blueprint.spec, blueprint.scheme, ITEM_BYTES[blueprint.spec.dtype]
    hidden, mlp, queries = spec.hidden, len(layout.mlp), spec.head_dim * len(layout.heads)
    qkv = queries + 2 * spec.head_dim * len(layout.kv_heads)
    rounded = scheme.method == "smoothquant" or (scheme.method, spec.dtype) == ("fp8", "bfloat16")
    product = 4 if scheme.method == "smoothquant" else item

    def linear(inputs: int, outputs: int, kept: int, normed: bool) -> int:
        """While it multiplies, or while it finishes into an output of its own."""
        copy = tokens * inputs * (1 if rounded else item * normed)
        expanded = item * inputs * outputs * (scheme.method != "none" and not rounded)
        finished = tokens * kept * item * (kept != outputs or product != item)
        return tokens * outputs * product + max(copy + expanded, finished + copy * rounded)

    fullest = tokens * item * (qkv + queries)
    if not tensorrt_target(blueprint):  # whose temporaries are all in the workspace
        fullest = max(
            fullest,
            linear(hidden, qkv, qkv, normed=True),
            linear(hidden, mlp * (1 + spec.gated), mlp, normed=True),
            linear(mlp, hidden, hidden, normed=False) + tokens * mlp * item,
        )
    # The step's input, the layer's, attention's output, the sum after it, and the positions.
    return tokens * (item * (3 * hidden + queries) + 8 * spec.head_dim) + fullest + _CUBLAS


def gpu_pages(blueprint: Blueprint, layout: RankLayout, free: int) -> tuple[int, int]:
    """The pages that a rank gets of `free` bytes, and the bytes that it lacks for the fewest."""
    cache = CacheConfig.of(blueprint)
    spare = int(free * blueprint.gpu_fraction) - sum(fixed_bytes(blueprint, layout).values())
    return cache.pages_within(layout, spare), cache.missing_bytes(layout, spare)
