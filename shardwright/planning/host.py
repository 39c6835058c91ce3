"""The host memory that each stage needs, for its whole process tree.

The constants are resident sizes measured on Linux x86-64, rounded up.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from shardwright.backends.interface import Backend
from shardwright.models.scheme import Scheme
from shardwright.system import hardware, resources

MB = 1_000_000

PARENT = 60 * MB
"""The command itself. What is left of the budget is the stages'."""

PYTHON = 33 * MB
_HUB = 110 * MB  # the client, and a chunk of each file that it is fetching
NUMPY = 13 * MB
MPI = 17 * MB
# MB by vocabulary, for the costliest form of saving. Large vocabularies have more merges a token.
_CONVERTING_TOKENIZER = {0: 90, 50_000: 160, 150_000: 520, 260_000: 670}
_LOADING_TOKENIZER = {0: 5, 50_000: 62, 150_000: 310, 260_000: 415}
_INDEX_ENTRY, _VIEW = 600, 1400  # for each stored tensor
_CUDA = 1400 * MB
_MOST_THREADS = 16
_DEQUANTIZING = 19  # more bytes for each value of a block that is read from a quantized source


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


IDLE = Need(PYTHON)
"""A stage with no weights to read."""


def download(from_hub: bool, tensors: int) -> Need:
    return Need(PYTHON + (_HUB if from_hub else 0) + tensors * _INDEX_ENTRY)


def convert(vocab: int, has_tokenizer: bool, tensors: int, quantized: bool) -> Need:
    """transformers reads the tokenizer there, and numpy checks a quantized source."""
    process = PYTHON + NUMPY if quantized else PYTHON
    if has_tokenizer:
        process = _by_vocab(_CONVERTING_TOKENIZER, vocab)
    return Need(process + tensors * _VIEW)


def tokenizer_bytes(vocab: int) -> int:
    """The peak while a converted tokenizer is loaded."""
    return _by_vocab(_LOADING_TOKENIZER, vocab)


def _by_vocab(megabytes: Mapping[int, int], vocab: int) -> int:
    """On the line through the two nearest measurements."""
    lines = list(pairwise(megabytes.items()))
    (low, at_low), (high, at_high) = next((one for one in lines if vocab <= one[1][0]), lines[-1])
    return int(MB * (at_low + (at_high - at_low) * (vocab - low) / (high - low)))


def scanning(budget: int, cores: int | None = None, dequantizes: bool = False) -> Streaming:
    """How round-to-nearest finds its scales. It makes one pass over a block, so large ones do."""
    threads = min(cores or resources.cores(), _MOST_THREADS)
    if dequantizes:
        return _pace(19 + _DEQUANTIZING, 1, (threads, 1 << 19), budget)
    return _pace(9, 1, (threads, 1 << 20), budget)


def streaming(
    scheme: Scheme,
    ranks: int,
    budget: int,
    cores: int | None = None,
    merges: bool = False,
    dequantizes: bool = False,
) -> Streaming:
    """How the ranks write their slices: the fastest way within the budget, or else the smallest.

    A rank that `merges` an adapter reads its A for each block, so that wants large blocks.
    """
    cores = cores or resources.cores()
    for processes in range(min(ranks, cores), 0, -1):
        # Two threads a core: one computes while the other waits for the disk. A block should fit
        # the processor's cache, but many threads need larger ones, or they queue for Python's lock.
        threads = min(2 * (cores // processes), _MOST_THREADS)
        fastest = threads, 1 << 18 if threads <= 4 and not merges else 1 << 20
        value_bytes = 19 if scheme.formats else 12 if merges else 8
        if dequantizes:
            value_bytes += _DEQUANTIZING
        choice = _pace(value_bytes, processes, fastest, budget)
        if choice.process_bytes * processes <= budget:
            break
    return choice


def _pace(value_bytes: int, processes: int, fastest: tuple[int, int], budget: int) -> Streaming:
    """`value_bytes` is what each value of a block takes, with its temporaries."""
    for threads, block in (fastest, (2, 1 << 18), (1, 1 << 16)):
        size = PYTHON + NUMPY + (MPI if processes > 1 else 0) + threads * block * value_bytes
        if size * processes <= budget:
            break
    return Streaming(size, processes, threads, block)


def build(ranks: int, backend: Backend, compiles_kernels: bool) -> Need:
    size = PYTHON + (MPI if ranks > 1 else 0) + backend.library_bytes
    if compiles_kernels:
        return Need(size + torch_process("cuda"), min(ranks, len(hardware.local_gpus())))
    return Need(size, min(ranks, resources.cores()))


def torch_process(device: str) -> int:
    libraries = (560 if hardware.torch_has_cuda() else 270) * MB
    return libraries + _CUDA if device == "cuda" else libraries
