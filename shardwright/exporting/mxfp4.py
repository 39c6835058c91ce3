"""Experts in MXFP4 as OpenAI publishes them: stacked, as NAME_blocks and NAME_scales.

transformers and vLLM read this only for a model that has nothing else quantized.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shardwright.checkpoints import reading
from shardwright.checkpoints.safetensors import Stream
from shardwright.formats.floats import Array
from shardwright.models.families.keys import Config
from shardwright.models.shards import Shard
from shardwright.models.tensors import TensorSpec
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.system.progress import Advance

_GROUP_BYTES = 16


def quantization_config(float_modules: list[str]) -> Config:
    return {"quant_method": "mxfp4", "modules_to_not_convert": [*float_modules, "lm_head"]}


def streams(
    values: Shard,
    places: Sequence[Array],
    source: QuantizedCheckpoint,
    block_values: int,
    advance: Advance,
) -> list[Stream]:
    """`places` has, for each slice, the ascending rows that it fills in one expert's matrix."""
    experts, columns = values.slices[0].experts, values.slices[0].columns
    outputs, groups = sum(map(len, places)), values.shape[1] // _GROUP_BYTES

    def blocks(read: Callable[[TensorSpec, range, range], Array], width: int) -> Iterator[Array]:
        for expert in experts:
            for rows in reading.row_blocks(range(outputs), len(columns), block_values):
                block = np.empty((len(rows), width), np.uint8)
                for piece, own in zip(values.slices, places, strict=True):
                    first, last = np.searchsorted(own, (rows.start, rows.stop))
                    if wanted := piece.tensor.expert_rows(expert)[first:last]:
                        block[own[first:last] - rows.start] = read(piece.tensor, wanted, columns)
                yield block
                advance(block.nbytes)

    shape, codes = (len(experts), outputs, groups), blocks(source.values, values.shape[1])
    return [
        Stream(f"{values.name}_blocks", "uint8", (*shape, _GROUP_BYTES), codes),
        Stream(f"{values.name}_scales", "uint8", shape, blocks(source.scales, groups)),
    ]
