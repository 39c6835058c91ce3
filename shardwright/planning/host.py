"""The host memory that each stage needs, for its whole process tree.

The constants are resident sizes measured on Linux x86-64, rounded up.
"""

from dataclasses import dataclass

from shardwright.backends.tensorrt import library, workspace
from shardwright.engines.manifest import Blueprint
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.operands import PAGE
from shardwright.models.layout import rank_layouts
from shardwright.planning import memory
from shardwright.quantization.scheme import Scheme
from shardwright.runtime.cache_config import CacheConfig
from shardwright.system import hardware, resources

MB = 1_000_000

PARENT = 50 * MB
"""The command itself. What is left of the budget is the stages'."""

_PYTHON = 31 * MB
_HUB = 110 * MB  # the client, and a chunk of each file that it is fetching
_NUMPY = 13 * MB
_MPI = 17 * MB
_TOKENIZER_BYTES_A_TOKEN = 900
_TENSORRT = 210 * MB
_TRANSFORMERS = 350 * MB
_CUDA = 1400 * MB
_MOST_THREADS = 16

SCORED_TOKENS = 512
"""The tokens whose logits and activations validation holds at a time."""


@dataclass(frozen=True)
class Need:
    """What one process of a stage needs, and how many would run with memory to spare."""

    process_bytes: int
    processes: int = 1

    def within(self, budget: int) -> int:
        """The peak under a budget. It is above the budget only if a single process is."""
        return self.process_bytes * max(1, min(self.processes, budget // self.process_bytes))


@dataclass(frozen=True)
class Streaming(Need):
    """How quantize or shard works through the weights. No choice here changes a byte."""

    threads: int = 1
    block_values: int = 1


IDLE = Need(_PYTHON)
"""A stage with no weights to read."""


def download(from_hub: bool) -> Need:
    return Need(_PYTHON + _HUB * from_hub)


def convert(vocab: int, has_tokenizer: bool) -> Need:
    return Need(_PYTHON + has_tokenizer * tokenizer_bytes(vocab))


def tokenizer_bytes(vocab: int) -> int:
    return _TOKENIZER_BYTES_A_TOKEN * vocab


def scanning(budget: int, cores: int | None = None) -> Streaming:
    """How plain rounding finds its scales. It makes one pass over a block, so large ones do."""
    return _pace(9, 1, (min(cores or resources.cores(), _MOST_THREADS), 1 << 20), budget)


def streaming(scheme: Scheme, ranks: int, budget: int, cores: int | None = None) -> Streaming:
    """How the ranks write their slices: the fastest way within the budget, or else the smallest."""
    cores = cores or resources.cores()
    for processes in range(min(ranks, cores), 0, -1):
        # Two threads a core: one computes while the other waits for the disk. A block should fit
        # the processor's cache, but many threads need larger ones, or they queue for Python's lock.
        threads = min(2 * (cores // processes), _MOST_THREADS)
        fastest = threads, 1 << 18 if threads <= 4 else 1 << 20
        choice = _pace(8 if scheme.method == "none" else 19, processes, fastest, budget)
        if choice.process_bytes * processes <= budget:
            break
    return choice


def _pace(value_bytes: int, processes: int, fastest: tuple[int, int], budget: int) -> Streaming:
    """`value_bytes` is what each value of a block takes, with its temporaries."""
    for threads, block in (fastest, (2, 1 << 18), (1, 1 << 16)):
        size = _PYTHON + _NUMPY + _MPI * (processes > 1) + threads * block * value_bytes
        if size * processes <= budget:
            break
    return Streaming(size, processes, threads, block)


def build(ranks: int, backend: str, compiles_kernels: bool) -> Need:
    size = _PYTHON + _MPI * (ranks > 1) + _TENSORRT * (backend == "tensorrt")
    if compiles_kernels:
        return Need(size + torch_process("cuda"), min(ranks, len(hardware.local_gpus())))
    return Need(size, min(ranks, resources.cores()))


def running(blueprint: Blueprint, device: str, tokens: int, resident: bool = True) -> int:
    """All ranks of an engine whose cache holds `tokens`, and the process that drives them."""
    spec, parallel = blueprint.spec, blueprint.parallel
    driver = tokenizer_bytes(spec.vocab) + (parallel.world > 1) * (_PYTHON + _NUMPY)
    total = parallel.world * (torch_process(device) + _MPI) + driver
    target = memory.tensorrt_target(blueprint)
    stands_in = bool(target and not library.fits_device(target, device))
    if device == "cuda" and not stands_in:
        return total + parallel.world * _TENSORRT * bool(target)
    for layout in rank_layouts(spec, parallel):
        parts = memory.weight_bytes(blueprint, layout)
        layer = max(size for part, size in parts.items() if part.startswith("layer"))
        streamed = sum(parts.values()) - (len(layout.layers) - 1) * layer
        step = 4 * SCORED_TOKENS * (6 * spec.hidden + 3 * len(layout.mlp))
        step += workspace.stand_in_bytes(blueprint, layout, SCORED_TOKENS) if stands_in else 0
        cache = tokens // PAGE * CacheConfig.of(blueprint).page_bytes(layout)
        weights = sum(parts.values()) + _rearranged(blueprint, parts) if resident else streamed
        total += parallel.dp * (weights + step + cache)
    return total


def _rearranged(blueprint: Blueprint, parts: dict[str, int]) -> int:
    """What the layouts of `kernels/linear_cpu.py` add to a rank's weights."""
    scheme = blueprint.scheme
    if memory.tensorrt_target(blueprint):
        return 0
    layers = sum(size for part, size in parts.items() if part.startswith("layer"))
    twice = scheme.floats or (scheme.format, blueprint.spec.dtype) == ("int4", "bfloat16")
    in_passing = max(parts.values())  # a tied head's copy stays
    return in_passing + (layers if twice else layers // 10 * (scheme.format == "int8"))


def validate(blueprint: Blueprint, device: str, resident: bool) -> Need:
    """The engine runs first and the reference after it, so the larger of the two counts."""
    spec, tp = blueprint.spec, blueprint.parallel.tp
    logits = SCORED_TOKENS * spec.vocab
    gathered = tp * logits * 2 * ITEM_BYTES[spec.dtype] * (device == "cpu")
    copies = 3 if blueprint.parallel.world > 1 else 1  # they travel from a rank to the driver
    engine = running(blueprint, device, SCORED_TOKENS, resident) + gathered + copies * 4 * logits
    variants = 2 + (blueprint.scheme.method != "none")
    layer = (
        variants
        * 4
        * SCORED_TOKENS
        * (6 * spec.hidden + 3 * spec.mlp_width + 2 * spec.heads * SCORED_TOKENS)
    )
    reference = torch_process(device) + _TRANSFORMERS + max(layer * (device == "cpu"), 8 * logits)
    return Need(max(engine, reference))


def engine_fits(blueprint: Blueprint, device: str, budget: int) -> bool:
    """Whether this machine can hold the whole engine at once."""
    if validate(blueprint, device, resident=True).process_bytes > budget:
        return False
    if device == "cpu":
        return True
    share = hardware.free_for_each(blueprint.parallel.world) - memory.CUDA_CONTEXT
    layouts = rank_layouts(blueprint.spec, blueprint.parallel)
    return not any(memory.gpu_pages(blueprint, layout, share)[1] for layout in layouts)


def torch_process(device: str) -> int:
    return (560 if hardware.torch_has_cuda() else 270) * MB + _CUDA * (device == "cuda")
