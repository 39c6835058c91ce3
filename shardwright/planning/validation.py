"""The host memory and the disk that it takes to run an engine, and to validate it."""

from shardwright.backends.registry import backend_of
from shardwright.engines.manifest import Blueprint
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.operands import PAGE
from shardwright.models.layout import RankLayout, rank_layouts
from shardwright.models.parallel import Parallel
from shardwright.models.shards import weight_bytes
from shardwright.models.tensors import layer_part
from shardwright.planning import host, memory
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.load_options import MAX_LOGITS_TOKENS
from shardwright.system import hardware

_TRANSFORMERS = 350 * host.MB
_QUERIES_AT_ONCE = 128  # as in validation/blocked_attention.py


def running(blueprint: Blueprint, device: str, tokens: int, resident: bool = True) -> int:
    """All ranks of an engine whose cache holds `tokens`, and the process that drives them."""
    parallel, backend = blueprint.parallel, backend_of(blueprint)
    total = parallel.world * (host.torch_process(device) + host.MPI)
    total += host.tokenizer_bytes(blueprint.spec.vocab)
    if parallel.world > 1:
        total += host.PYTHON + host.NUMPY
    if not backend.runs_on_host(blueprint.target, device):
        return total + parallel.world * backend.library_bytes
    cache = CacheConfig.of(blueprint)
    for layout in blueprint.layouts:
        step = (
            4 * MAX_LOGITS_TOKENS * (6 * blueprint.spec.hidden + 2 * memory.peak_features(layout))
        )
        step += backend.host_bytes(blueprint, layout, MAX_LOGITS_TOKENS, resident)
        # Attention copies a layer's keys and values to float32.
        step += 4 * tokens * max((one.values for one in layout.kv_caches().values()), default=0)
        pages = cache.total_bytes(layout, tokens // PAGE + 2)
        total += parallel.dp * (_loaded_bytes(blueprint, layout, resident) + step + pages)
    return total


def validating(blueprint: Blueprint, device: str, window: int, resident: bool) -> host.Need:
    """The engine runs first and the reference after it, so the larger of the two counts."""
    spec, parallel = blueprint.spec, blueprint.parallel
    window = min(window, blueprint.limits.max_seq_len)
    logits = MAX_LOGITS_TOKENS * spec.vocab
    engine = running(blueprint, device, window, resident)
    engine += 4 * logits * (3 if parallel.world > 1 else 1)  # a rank sends them to the driver
    activations = 0
    if device == "cpu":
        engine += parallel.tp * logits * 2 * ITEM_BYTES[spec.dtype]
        activations = _reference_activations(blueprint, window)
    reference = host.torch_process(device) + _TRANSFORMERS + max(activations, 8 * logits)
    return host.Need(max(engine, reference + host.tokenizer_bytes(spec.vocab)))


def logits_disk_bytes(blueprint: Blueprint, window: int, windows: int) -> int:
    """The engine's logits wait on disk for the reference."""
    return 4 * windows * min(window, blueprint.limits.max_seq_len) * blueprint.spec.vocab


def engine_fits(
    blueprint: Blueprint, device: str, budget: int, window: int = MAX_LOGITS_TOKENS
) -> bool:
    """Whether this machine can hold the whole engine at once."""
    if validating(blueprint, device, window, resident=True).process_bytes > budget:
        return False
    if device == "cpu":
        return True
    share = hardware.free_for_each(blueprint.parallel.world) - memory.CUDA_CONTEXT
    _, missing = memory.gpu_pages(blueprint, share)
    return not missing


def _loaded_bytes(blueprint: Blueprint, layout: RankLayout, resident: bool) -> int:
    parts = weight_bytes(layout, blueprint.scheme)
    if resident:
        return sum(parts.values())
    layers = [parts.pop(layer_part(layer)) for layer in layout.layers]
    return sum(parts.values()) + max(layers)


def _reference_activations(blueprint: Blueprint, window: int) -> int:
    """In float32, for each variant of the weights that the reference runs at once."""
    spec = blueprint.spec
    (whole,) = rank_layouts(spec, Parallel())
    heads = max(layer.mixer.heads for layer in spec.layers)
    # With ALiBi, transformers builds whole [heads, queries, keys] matrices.
    queries = window if any(layer.mixer.alibi for layer in spec.layers) else _QUERIES_AT_ONCE
    features = 6 * spec.hidden + 4 * memory.peak_features(whole) + 4 * heads * queries
    variants = 3 if blueprint.scheme.formats else 2
    return 4 * variants * window * features
