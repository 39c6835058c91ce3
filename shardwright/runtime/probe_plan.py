"""The sizes of the requests that validation sends to an engine. The planner asks here too."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwright.engines.manifest import Blueprint
from shardwright.kernels.capture_sizes import graph_sizes
from shardwright.kernels.operands import PAGE
from shardwright.models.parallel import UNSPLIT
from shardwright.runtime.cache_config import CacheConfig

SHORT_PROMPT = 6
"""The longest prompt of the batch."""
CHUNKED_PROMPT = 2 * PAGE - 2
"""Its decoding crosses into a new page."""
WHOLE_PROMPT = 6 * PAGE
"""On a GPU, a step of this size has kernels of its own."""

REFERENCE_BLOCK_VALUES = 1 << 21
REFERENCE_CACHE_BYTES = 128 << 20
"""Of a layer's weights, that the reference keeps on a CPU from one pass to the next."""
REFERENCE_READERS = 12
QUERIES_AT_ONCE = 128

_LONG = 17 * PAGE
_LONG_WITH_ALIBI = 10 * PAGE  # transformers holds ALiBi's whole score matrices
_LONG_ON_GPU = 8192 + PAGE  # a whole step of the default size, and a chunk after it
_CPU_BATCH = 24  # a CPU takes one kernel for all steps of more than 16 tokens
_STREAMED_BATCH = 4
_WATCHED_STRIDE = 7  # it has no factor in common with the size of any kernel's tile
_STATE_SLOTS = 12
_OTHER_SAMPLES = 16


@dataclass(frozen=True)
class ProbePlan:
    batch_sizes: tuple[int, ...]
    """Of consecutive decoding steps, in descending order."""
    long_length: int
    long_layers: tuple[int, ...]
    """Those that are checked on the long sequence."""
    boundaries: tuple[int, ...]
    """The windows and trained lengths that a sequence may pass, by the engine's limits."""

    @classmethod
    def of(
        cls,
        blueprint: Blueprint,
        device: str,
        resident: bool,
        max_length: int,
        more_boundaries: Iterable[int] = (),
        layer_types: Sequence[str] = (),
    ) -> "ProbePlan":
        """The last two come from the source's config, in case the spec has missed something."""
        spec, limits = blueprint.spec, blueprint.limits
        mixers = [layer.mixer for layer in spec.layers]
        edges = {spec.context, *more_boundaries}
        edges |= {getattr(mixer, "window", 0) for mixer in mixers}
        edges |= {rope.original_max_position_embeddings for rope in spec.ropes}
        boundaries = sorted(edge for edge in edges if 0 < edge < limits.max_seq_len - 1)
        if has_alibi(blueprint):
            lengths = [_LONG_WITH_ALIBI]
        else:
            lengths = [_LONG_ON_GPU if device == "cuda" and resident else _LONG]
            lengths += [edge + max(edge // 8, PAGE) for edge in boundaries if edge < max_length]
        kinds: dict[object, int] = {}
        for layer, mixer in enumerate(mixers):
            kind = mixer.rope, mixer.cache(UNSPLIT), *layer_types[layer : layer + 1]
            kinds.setdefault(kind, layer)
        return cls(
            batch_sizes=_batch_sizes(limits.max_batch_size, device, resident),
            long_length=min(max(lengths), max_length, limits.max_seq_len),
            long_layers=tuple(kinds.values()),
            boundaries=tuple(boundaries),
        )

    @property
    def watched(self) -> list[int]:
        """The requests of the batch that are checked: a spread, and the last of each size."""
        largest = self.batch_sizes[0]
        spread = range(0, largest, max(_WATCHED_STRIDE, largest // 32 | 1))
        return sorted({*spread, *(size - 1 for size in self.batch_sizes)})

    @property
    def sampled_tokens(self) -> int:
        """At most, of the requests that are checked."""
        decodes = sum(request < size for size in self.batch_sizes for request in self.watched)
        return decodes + len(self.watched) + _OTHER_SAMPLES

    @property
    def traced_tokens(self) -> int:
        """At most, of those that go through every layer."""
        prompts = SHORT_PROMPT * len(self.watched) + 2 * CHUNKED_PROMPT + WHOLE_PROMPT
        return prompts + self.sampled_tokens

    def cache_pages(self, blueprint: Blueprint, window: int) -> int:
        """Enough for each probe, and for a window of the text."""
        cache = CacheConfig.of(blueprint)
        longest = min(max(window, self.long_length), blueprint.limits.max_seq_len)
        pages = max(cache.pages_for(longest), 2 * self.batch_sizes[0] + 8)
        if not cache.pages_per_state:
            return pages
        # Recurrent states are large, so they cut the batch short of the plan's.
        slots = min(_STATE_SLOTS, cache.state_slots(cache.max_pages))
        return max(pages, bisect.bisect_left(range(cache.max_pages), slots, key=cache.state_slots))


def scored_rows(vocab: int, device: str) -> int:
    """The tokens whose logits the reference holds at once."""
    return max(128, (1 << 26 if device == "cuda" else 1 << 22) // vocab)


def windows_at_once(window: int, device: str) -> int:
    return max(1, 4096 // window) if device == "cuda" else 1


def has_alibi(blueprint: Blueprint) -> bool:
    return any(layer.mixer.alibi for layer in blueprint.spec.layers)


def _batch_sizes(max_batch_size: int, device: str, resident: bool) -> tuple[int, ...]:
    """One for each CUDA graph. Every other one of the larger ones leaves a row of padding."""
    if not resident:  # each step reads all the weights
        return min(max_batch_size, _STREAMED_BATCH), 1
    if device == "cpu":
        return tuple(reversed(graph_sizes(min(max_batch_size, _CPU_BATCH))))
    sizes = graph_sizes(max_batch_size)
    for n in range(1, len(sizes), 2):
        sizes[n] = max(sizes[n] - 1, sizes[n - 1] + 1)
    return (*reversed(sizes), 1)
