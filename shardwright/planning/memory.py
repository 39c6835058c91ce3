"""A rank's device memory. `plan` reports it, and the runtime sizes its KV cache from it."""

from dataclasses import dataclass

from shardwright.backends.tensorrt import workspace
from shardwright.engines import Blueprint, Manifest, Target
from shardwright.kernels.operands import PAGE
from shardwright.models.layout import RankLayout
from shardwright.models.shards import rank_parts
from shardwright.models.tensors import ITEM_BYTES
from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.pipelines.system.resources import format_size

CUDA_CONTEXT = 600_000_000
"""What the driver takes from a GPU for each process."""

_LIBRARY_WORKSPACES = 200_000_000  # cuBLAS, loaded kernels, the allocator's rounding
_GRAPH_BYTES_A_LAYER = 100_000
_NCCL_BUFFERS = 1_000_000_000
_HOST_CACHE_SHARE = 0.25  # of the host's spare memory: unlike a GPU, it has other users


@dataclass(frozen=True)
class Proposal(Blueprint):
    """An engine that is not built yet, and what it would be built for."""

    target: Target


def tensorrt_target(blueprint: Blueprint) -> Target | None:
    aimed = blueprint.target if isinstance(blueprint, Proposal | Manifest) else None
    return aimed if aimed and aimed.backend == "tensorrt" else None


def graph_sizes(most: int) -> list[int]:
    """The batch sizes that get a CUDA graph. A batch is padded to the next one."""
    ladder = [
        1,
        2,
        4,
        8,
        16,
        24,
        *range(32, 256, 16),
        *range(256, 1024, 32),
        *range(1024, most, 256),
    ]
    return [size for size in ladder if size < most] + [most]


def weight_bytes(blueprint: Blueprint, layout: RankLayout) -> dict[str, int]:
    parts = rank_parts(layout, blueprint.scheme)
    return {part: sum(shard.nbytes for shard in shards) for part, shards in parts.items()}


def page_bytes(blueprint: Blueprint, layout: RankLayout) -> int:
    spec, limits = blueprint.spec, blueprint.limits
    head = spec.head_dim * ITEM_BYTES[limits.cache_dtype(spec)] + 4 * (limits.kv_dtype != "auto")
    return 2 * PAGE * len(layout.layers) * len(layout.kv_heads) * head


def fixed_bytes(blueprint: Blueprint, layout: RankLayout) -> dict[str, int]:
    """Everything but the KV cache, at the largest step that the limits allow."""
    spec, limits, parallel = blueprint.spec, blueprint.limits, blueprint.parallel
    item, batch = ITEM_BYTES[spec.dtype], limits.max_batch_size
    up = len(layout.mlp) * (1 + spec.gated)
    attention = spec.head_dim * (3 * len(layout.heads) + 2 * len(layout.kv_heads))
    token = item * (4 * spec.hidden + max(up + len(layout.mlp), attention))
    dequantized = 0 if blueprint.scheme.method == "none" else item * up * spec.hidden
    plans = {}
    if tensorrt_target(blueprint):  # a block's temporaries are all in the workspace
        plans, dequantized = {"workspace": workspace.rank_bytes(blueprint, layout)}, 0
        token = item * (4 * spec.hidden + attention)
    # Gathering leaves the rank's own columns, all ranks' columns, and those side by side.
    logits = (
        layout.last
        * batch
        * item
        * len(layout.vocab)
        * (1 if parallel.tp == 1 else 1 + 2 * parallel.tp)
    )
    graphs = len(graph_sizes(batch)) * len(layout.layers) * _GRAPH_BYTES_A_LAYER
    return {
        "weights": sum(weight_bytes(blueprint, layout).values()),
        "activations": limits.max_batch_tokens * token + dequantized,
        "logits": logits,
        "sampler": (batch + 1)
        * 4
        * (layout.last * spec.vocab + limits.sequence_pages + spec.head_dim),
        # The graphs have a pool of their own, for a decoding step of the largest batch.
        "graphs": graphs + batch * token + dequantized + logits + _LIBRARY_WORKSPACES,
        "communication": _NCCL_BUFFERS * (parallel.ranks > 1),
        **plans,
    }


def page_range(blueprint: Blueprint) -> tuple[int, int]:
    """Enough for one sequence of full length, and for a whole batch of them. One page is spare."""
    limits = blueprint.limits
    return limits.sequence_pages + 1, limits.max_batch_size * (limits.sequence_pages + 1) + 1


def spare_gpu_bytes(blueprint: Blueprint, layout: RankLayout, free: int) -> int:
    return int(free * blueprint.gpu_fraction) - sum(fixed_bytes(blueprint, layout).values())


def cache_pages(blueprint: Blueprint, layout: RankLayout, free: int, on_gpu: bool) -> int:
    (least, most), page = page_range(blueprint), page_bytes(blueprint, layout)
    if not on_gpu:
        spare = free - sum(weight_bytes(blueprint, layout).values())
        return min(max(int(spare * _HOST_CACHE_SHARE) // page, least), most)
    spare = spare_gpu_bytes(blueprint, layout, free)
    if spare < least * page:
        raise ShardwrightError(
            f"This rank needs {format_size(least * page - spare)} more GPU memory than its share "
            f"of the {format_size(free)} that is free. Free the GPU, or see `shardwright plan`."
        )
    return min(spare // page, most)
