"""The activations of all calibration tokens at one point of the model, chunk by chunk."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from shardwright.checkpoints.loading import as_array


class Spool:
    """The chunks stay on their device. With a folder to spill to, they wait in files there."""

    def __init__(self, spill: Path | None, chunks: Iterable[Tensor] = ()) -> None:
        self._folder = spill and Path(tempfile.mkdtemp(dir=spill))
        self._chunks: list[tuple[Tensor, torch.Size]] = []
        if self._folder:
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        for chunk in chunks:
            self.append(chunk)

    def append(self, chunk: Tensor) -> None:
        if self._folder:
            (self._folder / str(len(self._chunks))).write_bytes(as_array(chunk).data)
        self._chunks.append((chunk.new_empty(0) if self._folder else chunk, chunk.shape))

    def __iter__(self) -> Iterator[Tensor]:
        for number, (chunk, shape) in enumerate(self._chunks):
            if self._folder:
                spilled = torch.empty(shape, dtype=chunk.dtype)
                with (self._folder / str(number)).open("rb") as file:
                    file.readinto(as_array(spilled).data)
                chunk = spilled.to(chunk.device)
            yield chunk
