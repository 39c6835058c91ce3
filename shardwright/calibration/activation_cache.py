"""The activations of all calibration tokens at one point of the model, chunk by chunk."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from shardwright.checkpoints.loading import as_array


class ActivationCache:
    """The chunks stay on their device. With a folder to spill to, they wait in a file there."""

    def __init__(self, tokens: int, spill: Path | None, chunks: Iterable[Tensor] = ()) -> None:
        self._tokens, self._spans = tokens, list[slice]()
        self._file = spill and tempfile.TemporaryFile(dir=spill)  # noqa: SIM115  (closed below)
        self._kept = torch.empty(0)
        if self._file:
            weakref.finalize(self, self._file.close)
        for chunk in chunks:
            self.append(chunk)

    def append(self, chunk: Tensor) -> None:
        if not self._spans:  # chunks allocated one by one would fragment the heap
            self._kept = chunk.new_empty(0 if self._file else self._tokens, chunk.shape[1])
        start = self._spans[-1].stop if self._spans else 0
        self._spans.append(slice(start, start + len(chunk)))
        if self._file:
            self._file.write(as_array(chunk).data)
        else:
            self._kept[self._spans[-1]] = chunk

    def __iter__(self) -> Iterator[Tensor]:
        for span in self._spans:
            if not self._file:
                yield self._kept[span]
                continue
            chunk = self._kept.new_empty(span.stop - span.start, self._kept.shape[1], device="cpu")
            self._file.seek(span.start * chunk[0].nbytes)
            self._file.readinto(as_array(chunk).data)
            yield chunk.to(self._kept.device)

    def rows(self, tokens: Tensor) -> Tensor:
        """Those of some tokens, by their numbers."""
        if not self._file:
            return self._kept[tokens]
        rows = self._kept.new_empty(len(tokens), self._kept.shape[1], device="cpu")
        for token, row in zip(tokens.tolist(), as_array(rows), strict=True):
            self._file.seek(token * row.nbytes)
            self._file.readinto(row.data)
        return rows.to(self._kept.device)

    def add_to_rows(self, tokens: Tensor, values: Tensor) -> None:
        """No token may be named twice."""
        sums = self.rows(tokens).add_(values)
        if not self._file:
            self._kept[tokens] = sums
            return
        for token, row in zip(tokens.tolist(), as_array(sums), strict=True):
            self._file.seek(token * row.nbytes)
            self._file.write(row.data)
