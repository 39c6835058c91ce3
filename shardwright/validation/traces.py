"""A probe's trace, arranged as padded batches of whole sequences for the reference."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardwright.runtime import taps
from shardwright.system.errors import ShardwrightError
from shardwright.validation.probes import Probe, Row, Run

PREFILL, DECODING = "prefill", "decoding"

_ALL = slice(None)
_ABSURD = 1e9
_MOST_PADDING = 256
_MILESTONES = (512, 1024, 2048, 4096)  # they only help to say where a fault begins


@dataclass(frozen=True)
class Circumstances:
    """How one token was computed."""

    position: int
    phase: str
    situations: tuple[str, ...]
    step_tokens: int


class TracedBatch:
    """Runs of one probe, padded on the right. What it reads has a row for each real token."""

    def __init__(
        self,
        probe: Probe,
        runs: Sequence[Run],
        rope_length: int | None,
        boundaries: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.probe, self.rope_length = probe, rope_length
        self._dtype, self._device = dtype, device
        sequences = [_cached_rows(probe, run) + run.rows for run in runs]
        lengths = torch.tensor([len(rows) for rows in sequences])
        self.is_real = (torch.arange(int(lengths.max())) < lengths[:, None]).to(device)
        """[sequences, tokens]"""
        ids = [
            token
            for run, rows in zip(runs, sequences, strict=True)
            for token in run.sequence.tokens[: len(rows)]
        ]
        self.ids = self.padded(torch.tensor(ids, device=device))
        self._file_rows = torch.tensor(
            [row.index for rows in sequences for row in rows], device=device
        )
        own = [
            (end - len(run.rows) + n, run, row)
            for run, end in zip(runs, lengths.cumsum(0).tolist(), strict=True)
            for n, row in enumerate(run.rows)
        ]
        self.computed = torch.tensor([place for place, _, _ in own], device=device)
        """The real tokens that did not come from the prefix cache."""
        self.rows = [row for _, _, row in own]
        self.circumstances = [_circumstances(run, row, boundaries) for _, run, row in own]
        """Of each of those, as `rows` is."""

    def read(self, layer: int, tap: str, tp_rank: int = 0, features: slice = _ALL) -> Tensor:
        """float32 [real tokens, features]"""
        data = np.fromfile(taps.tap_file(self.probe.folder, layer, tap, tp_rank), np.uint8)
        rows = torch.from_numpy(data).to(self._device).view(self._dtype)
        values = rows.view(self.probe.num_rows, -1)[self._file_rows, features].float()
        # A value that is not finite must fail where it arose, and not upset what is computed next.
        return values.nan_to_num_(_ABSURD).clamp_(-_ABSURD, _ABSURD)

    def has(self, layer: int, tap: str) -> bool:
        return taps.tap_file(self.probe.folder, layer, tap).exists()

    def padded(self, rows: Tensor) -> Tensor:
        """From a row for each real token to [sequences, tokens, ...]."""
        result = rows.new_zeros(*self.is_real.shape, *rows.shape[1:])
        result[self.is_real] = rows
        return result


def read_logits(probe: Probe, depth: int, vocab: int, index: int) -> Tensor:
    path = taps.tap_file(probe.folder, depth, taps.LOGITS)
    return torch.from_numpy(np.fromfile(path, np.float32, vocab, offset=4 * vocab * index))


def batches(
    probe: Probe,
    boundaries: Sequence[int],
    rope_scales_past: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[TracedBatch]:
    """Past `rope_scales_past`, rope depends on a sequence's length when it was last prefilled."""
    together: dict[tuple[int | None, bool], list[Run]] = defaultdict(list)
    for run in probe.runs:
        length = run.rows[-1].position + 1
        if rope_scales_past is None or length <= rope_scales_past:
            rope_length = None
        elif run.rope_length > rope_scales_past:
            rope_length = run.rope_length
        else:  # it should have been prefilled again on the way
            rope_length = length
        together[rope_length, length > _MOST_PADDING].append(run)
    for (rope_length, _), runs in together.items():
        yield TracedBatch(probe, runs, rope_length, boundaries, dtype, device)


def _cached_rows(probe: Probe, run: Run) -> list[Row]:
    """The rows, of an earlier run, of the tokens that this one took from the prefix cache."""
    start, tokens = run.rows[0].position, run.sequence.tokens
    positions = [row.position for row in run.rows]
    if positions != list(range(start, start + len(positions))) or positions[-1] >= len(tokens):
        raise _misplaced(f"ran a request's tokens at positions that end in {positions[-8:]}")
    if not start:
        return []
    for other in probe.runs[: probe.runs.index(run)]:
        is_whole = other.rows[0].position == 0 and len(other.rows) >= start
        is_alike = other.frequencies == run.frequencies
        if is_whole and is_alike and other.sequence.tokens[:start] == tokens[:start]:
            return other.rows[:start]
    raise _misplaced(f"took {start} tokens from the prefix cache that no request had computed")


def _misplaced(deed: str) -> ShardwrightError:
    return ShardwrightError(f"The engine's scheduler {deed}. No engine was published.")


def _circumstances(run: Run, row: Row, boundaries: Sequence[int]) -> Circumstances:
    start = run.rows[0].position
    edges = sorted({*boundaries, *_MILESTONES})
    situations = [f"past position {edge}" for edge in edges if row.position >= edge]
    if start:
        situations.append("after a prefix-cache hit")
    if run.resumed:
        situations.append("after a preemption")
    if row.span_length > 1 and row.span_start > start:
        situations.append("in a later chunk of a prompt")
    phase = DECODING if row.span_length == 1 else PREFILL
    return Circumstances(row.position, phase, tuple(situations), row.step_tokens)
