"""A layer's weights during calibration: matrix by matrix, the floats give way to the engine's."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwright.calibration.forward import FloatWeights
from shardwright.calibration.solving import Quantized
from shardwright.checkpoints import safetensors
from shardwright.checkpoints.loading import as_array
from shardwright.formats.floats import Array
from shardwright.formats.weights import WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.shards import Shard
from shardwright.models.tensors import TensorSpec
from shardwright.quantization.quantized import Report, global_scale_name, scale_name


class LayerWeights:
    def __init__(self, shards: Sequence[Shard], weights: FloatWeights, scheme: Scheme) -> None:
        """`weights` lacks the experts, which are too large to hold."""
        self.weights = weights
        self._shards = {shard.name: shard for shard in shards if shard.name in weights}
        self.pending = {
            shard.name.removesuffix(".weight"): format
            for shard in self._shards.values()
            if (format := scheme.format_of(shard.slices[0].tensor))
        }
        """The modules to quantize, with their formats."""
        self.report: Report = {"relative_errors": {}, "remarks": {}}
        self._scheme = scheme
        self._quantized: dict[str, Quantized] = {}
        self._scaled: set[str] = set()

    @property
    def parameters(self) -> set[str]:
        """The modules that are never quantized, such as a router."""
        own = (
            name for name, one in self._shards.items() if one.slices[0].tensor.role == "parameter"
        )
        return {name.removesuffix(".weight") for name in own}

    def keep_scaled(self, module: str) -> None:
        """Smoothing has changed one of the `parameters`, so it is written too."""
        name = f"{module}.weight"
        self._scaled.add(name)
        self.weights[name] = self.weights[name].to(getattr(torch, self._shards[name].dtype)).float()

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

    def streams(self) -> list[safetensors.Stream]:
        return [
            safetensors.Stream(name, dtype, block.shape, [block])
            for name, dtype, block in self._blocks()
        ]

    def _blocks(self) -> Iterator[tuple[str, str, Array]]:
        for name, weight in self.weights.items():
            dtype = self._shards[name].dtype
            for tensor, rows in self._members(name):
                # Smoothing may have scaled any norm or bias.
                if name in self._scaled or (weight.ndim == 1 and tensor.role in ("norm", "linear")):
                    yield tensor.name, dtype, as_array(weight[rows].to(getattr(torch, dtype)))
                elif format := self._scheme.format_of(tensor):
                    yield from stored_blocks(tensor, format, self._quantized[name], rows)

    def _members(self, name: str) -> Iterator[tuple[TensorSpec, slice]]:
        """The canonical tensors that are fused under a name, and the rows of each."""
        start = 0
        for piece in self._shards[name].slices:
            yield piece.tensor, slice(start, start + len(piece.rows))
            start += len(piece.rows)


def stored_blocks(
    tensor: TensorSpec, format: WeightFormat, quantized: Quantized, rows: slice
) -> Iterator[tuple[str, str, Array]]:
    """The name, dtype and contents of each thing that the stage writes for some rows."""
    values, scales, global_scale = quantized.stored(format, rows)
    yield tensor.name, format.storage, values
    yield scale_name(tensor), format.scale_storage, scales
    if format.has_global_scale:
        yield global_scale_name(tensor), "float32", np.full(len(values), global_scale, np.float32)


def _norm(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix))
