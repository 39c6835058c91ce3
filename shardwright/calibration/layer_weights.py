"""A layer's weights during calibration: matrix by matrix, the floats give way to the engine's."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardwright.calibration.forward import FloatWeights
from shardwright.calibration.solving import Quantized
from shardwright.checkpoints import safetensors
from shardwright.checkpoints.loading import as_array
from shardwright.formats.dequantize import pack
from shardwright.formats.floats import Array
from shardwright.models.scheme import Scheme
from shardwright.models.shards import Shard
from shardwright.models.tensors import TensorSpec
from shardwright.quantization.quantized import Report, scale_name


class LayerWeights:
    def __init__(self, shards: Sequence[Shard], weights: FloatWeights, scheme: Scheme) -> None:
        self.weights = weights
        self.pending = {
            shard.name.removesuffix(".weight"): format
            for shard in shards
            if (format := scheme.format_of(shard.slices[0].tensor))
        }
        """The modules to quantize, with their formats."""
        self.report: Report = {"relative_errors": {}, "remarks": {}}
        self._scheme = scheme
        self._shards = {shard.name: shard for shard in shards}
        self._quantized: dict[str, Quantized] = {}

    def matrix(self, module: str) -> Tensor:
        return self.weights[f"{module}.weight"]

    def settle(self, module: str, quantized: Quantized, remark: str | None = None) -> None:
        """Fix a matrix's values. From now on the layer runs with them."""
        name = f"{module}.weight"
        before, after = self.weights[name], quantized.dequantized()
        self._quantized[name] = quantized
        self.weights[name] = after
        for tensor, rows in self._members(name):
            error = _norm(after[rows] - before[rows]) / (_norm(before[rows]) or 1)
            self.report["relative_errors"][tensor.name] = round(error, 6)
            if remark:
                self.report["remarks"][tensor.name] = remark

    def write(self, path: Path, dtype: str) -> None:
        streams = [
            safetensors.Stream(name, kind, block.shape, [block])
            for name, kind, block in self._blocks(dtype)
        ]
        safetensors.write(path, streams)

    def _blocks(self, dtype: str) -> Iterator[tuple[str, str, Array]]:
        for name, weight in self.weights.items():
            for tensor, rows in self._members(name):
                if weight.ndim == 1 and tensor.role in (
                    "norm",
                    "linear",
                ):  # smoothing may have scaled it
                    yield tensor.name, dtype, as_array(weight[rows].to(getattr(torch, dtype)))
                elif format := self._scheme.format_of(tensor):
                    quantized = self._quantized[name]
                    yield (
                        tensor.name,
                        format.storage,
                        pack(format, as_array(quantized.values[rows])),
                    )
                    yield scale_name(tensor), dtype, as_array(quantized.scales[rows])

    def _members(self, name: str) -> Iterator[tuple[TensorSpec, slice]]:
        """The canonical tensors that are fused under a name, and the rows of each."""
        start = 0
        for piece in self._shards[name].slices:
            yield piece.tensor, slice(start, start + len(piece.rows))
            start += len(piece.rows)


def _norm(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix))
