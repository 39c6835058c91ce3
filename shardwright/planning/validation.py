"""The host memory and the disk that it takes to run an engine, and to validate it."""

from collections.abc import Iterable
from dataclasses import replace

from shardwright.backends.registry import backend_of
from shardwright.engines.manifest import Blueprint
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.operands import PAGE
from shardwright.models.layer import LayerSpec
from shardwright.models.layout import RankLayout
from shardwright.models.parallel import UNSPLIT, TPRank
from shardwright.models.shards import rank_parts, weight_bytes
from shardwright.models.tensors import layer_part
from shardwright.planning import host, memory
from shardwright.runtime import probe_plan
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.load_options import MAX_LOGITS_TOKENS
from shardwright.runtime.probe_plan import ProbePlan
from shardwright.system import hardware

_TRANSFORMERS = 260 * host.MB
_BLOCK_VALUE_BYTES = 32  # a block of weights, with what it takes to dequantize it
_SCORE_COPIES = 4  # the product, scaled, masked, and its softmax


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
        step += 4 * tokens * max((layer.values for layer in layout.kv_caches().values()), default=0)
        pages = cache.total_bytes(layout, tokens // PAGE + 2)
        total += parallel.dp * (_loaded_bytes(blueprint, layout, resident) + step + pages)
    return total


def engine_fits(blueprint: Blueprint, device: str, budget: int, gpu_reserve: int = 0) -> bool:
    """Whether this machine can hold the whole engine at once, and `gpu_reserve` for each rank."""
    if running(blueprint, device, MAX_LOGITS_TOKENS) > budget:
        return False
    if device == "cpu":
        return True
    share = hardware.free_for_each(blueprint.parallel.world) - memory.CUDA_CONTEXT
    _, missing = memory.gpu_pages(blueprint, share - gpu_reserve)
    return not missing


def can_hold_probes(
    blueprint: Blueprint, device: str, budget: int, window: int, max_length: int
) -> bool:
    """Whether validate can keep all of one replica's layers loaded."""
    plan = ProbePlan.of(blueprint, device, True, max_length)
    probing = _probing(blueprint, device, True, window, plan)
    spec = blueprint.spec
    # The CUDA graphs copy what they trace to buffers.
    values = _traced_features(blueprint, spec.layers, ranks=1) + spec.vocab
    buffers = ITEM_BYTES[spec.dtype] * blueprint.limits.max_batch_size * values
    return probing <= budget and engine_fits(_one_replica(blueprint), device, budget, buffers)


def validating(
    blueprint: Blueprint, device: str, resident: bool, window: int, max_length: int
) -> host.Need:
    """The engine runs first and the reference after it, so the larger of the two counts."""
    plan = ProbePlan.of(blueprint, device, resident, max_length)
    window = min(window, blueprint.limits.max_seq_len)
    reference = host.torch_process(device) + _TRANSFORMERS
    reference += 2 * host.tokenizer_bytes(blueprint.spec.vocab)  # the engine's and the source's
    block = _BLOCK_VALUE_BYTES * probe_plan.REFERENCE_BLOCK_VALUES
    if device == "cpu":
        reference += _reference_bytes(blueprint, window, plan, block)
    else:
        logits = 4 * probe_plan.scored_rows(blueprint.spec.vocab, device) * blueprint.spec.vocab
        reference += probe_plan.REFERENCE_READERS * block + logits
    return host.Need(max(_probing(blueprint, device, resident, window, plan), reference))


def logits_disk_bytes(blueprint: Blueprint, window: int, windows: int) -> int:
    """The engine's logits wait on disk for the reference."""
    return 4 * windows * min(window, blueprint.limits.max_seq_len) * blueprint.spec.vocab


def trace_disk_bytes(blueprint: Blueprint, device: str, max_length: int) -> int:
    """So do the activations of the probes."""
    spec, tp = blueprint.spec, blueprint.parallel.tp
    plan = ProbePlan.of(blueprint, device, True, max_length)
    long_layers = [spec.layers[layer] for layer in plan.long_layers]
    values = plan.traced_tokens * _traced_features(blueprint, spec.layers, tp)
    values += (plan.long_length + 3 * PAGE) * _traced_features(blueprint, long_layers, tp)
    return ITEM_BYTES[spec.dtype] * values + 4 * plan.sampled_tokens * spec.vocab


def _traced_features(blueprint: Blueprint, layers: Iterable[LayerSpec], ranks: int) -> int:
    """For each token: the residual stream twice a layer, and so many ranks' parts of its mixer."""
    mixers = (layer.mixer.peak_features(TPRank(0, blueprint.parallel.tp)) for layer in layers)
    return sum(2 * blueprint.spec.hidden + ranks * mixer for mixer in mixers)


def _one_replica(blueprint: Blueprint) -> Blueprint:
    return replace(blueprint, parallel=replace(blueprint.parallel, dp=1))


def _probing(
    blueprint: Blueprint, device: str, resident: bool, window: int, plan: ProbePlan
) -> int:
    spec, parallel = blueprint.spec, blueprint.parallel
    logits = MAX_LOGITS_TOKENS * spec.vocab
    tokens = PAGE * plan.cache_pages(blueprint, window)
    total = running(_one_replica(blueprint), device, tokens, resident)
    total += 4 * logits * (3 if parallel.ranks > 1 else 1)  # a rank sends them to the driver
    if device == "cpu":
        total += parallel.tp * logits * 2 * ITEM_BYTES[spec.dtype]
    return total


def _loaded_bytes(blueprint: Blueprint, layout: RankLayout, resident: bool) -> int:
    parts = weight_bytes(layout, blueprint.scheme)
    if resident:
        return sum(parts.values())
    for part, shards in rank_parts(layout, blueprint.scheme).items():
        for shard in shards:
            if shard.slices[0].tensor.experts and shard.holds == "values":
                # Of these, one expert is mapped and copied while the last one's copy is alive.
                parts[part] -= shard.nbytes - 3 * shard.nbytes // len(shard.slices[0].experts)
    layers = [parts.pop(layer_part(layer)) for layer in layout.layers]
    return sum(parts.values()) + max(layers)


def _reference_bytes(blueprint: Blueprint, window: int, plan: ProbePlan, block: int) -> int:
    """On a CPU: the weights that it keeps, and the float32 activations of its largest pass."""
    spec, layers = blueprint.spec, set(blueprint.spec.layers)
    heads = max(layer.mixer.max_tp for layer in layers)
    mixer = 6 * spec.hidden + 3 * max(layer.mixer.peak_features(UNSPLIT) for layer in layers)
    widest = max(layer.feed_forward.peak_features(UNSPLIT) for layer in layers)
    whole = max(mixer, 6 * spec.hidden + 2 * widest)

    def a_pass(sequences: int, length: int, features: int) -> int:
        # With ALiBi, transformers builds whole [heads, queries, keys] matrices.
        queries = length if probe_plan.has_alibi(blueprint) else probe_plan.QUERIES_AT_ONCE
        return 4 * sequences * length * (features + _SCORE_COPIES * heads * queries)

    # A probe's sequences each run twice, and three of them are chunked prompts.
    probes = a_pass(6, probe_plan.CHUNKED_PROMPT + PAGE, whole), a_pass(2, plan.long_length, mixer)
    logits = 4 * 5 * probe_plan.scored_rows(spec.vocab, "cpu") * spec.vocab
    activations = max(a_pass(1, window, whole), *probes, logits) + 4 * window * spec.hidden
    experts = (layer.experts for layer in layers if layer.experts)
    one_expert = 4 * 5 * spec.hidden * max((one.width for one in experts), default=0)
    weights = min(probe_plan.REFERENCE_CACHE_BYTES + block, 16 * spec.parameter_count)
    return weights + one_expert + activations
