"""What an exported checkpoint holds: its config, and its tensors by their published names."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from shardwright.checkpoints import reading
from shardwright.checkpoints.convert import Checkpoint
from shardwright.formats.weights import WeightFormat
from shardwright.models.families.keys import Config
from shardwright.models.families.registry import family_of
from shardwright.models.origins import Origin
from shardwright.models.scheme import Scheme
from shardwright.models.shards import Shard, stack
from shardwright.models.tensors import Slice

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class ExportedTensor:
    shards: list[Shard]
    """Its values, and for a quantized matrix its scales and any zero points."""
    origin: Origin

    @property
    def module(self) -> str:
        return self.shards[0].name.rpartition(".")[0]


def entries(checkpoint: Checkpoint, scheme: Scheme) -> dict[str, list[ExportedTensor]]:
    """By part. Matrices that the family fuses get their rows back in its order."""
    spec = checkpoint.spec
    family, config = family_of(checkpoint.config).exported(checkpoint.config, spec)
    runs: dict[str, dict[int, Slice]] = {}  # by published name, then by the first published row
    origins = {}
    for tensor in spec.tensors():
        if tensor.role == "head" and spec.tied and not scheme.quantizes_head:
            continue
        origin, view = family.origin_of(tensor, config, spec), checkpoint.views[tensor.name]
        prefix = "" if tensor.role == "head" else family.exported_prefix
        name = f"{prefix}{origin.name(tensor.kind)}"
        origins[name] = origin
        rows, columns = range(view.shape[0]), range(reading.width_of(view))
        places = reading.stored_rows(replace(view, rows=origin.rows), rows)
        edges = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(rows)]
        for start, stop in pairwise(edges):
            runs.setdefault(name, {})[int(places[start])] = Slice(tensor, rows[start:stop], columns)
    parts: dict[str, list[ExportedTensor]] = {}
    for name, placed in runs.items():
        slices = [placed[row] for row in sorted(placed)]
        exported = ExportedTensor(stack(name, slices, spec.dtype, scheme), origins[name])
        parts.setdefault(slices[0].tensor.part, []).append(exported)
    return parts


def config(checkpoint: Checkpoint, scheme: Scheme) -> Config:
    spec = checkpoint.spec
    _, published = family_of(checkpoint.config).exported(checkpoint.config, spec)
    published = {key: value for key, value in published.items() if key not in _QUANTIZATION_KEYS}
    published |= {"dtype": spec.dtype, "torch_dtype": spec.dtype}
    published["tie_word_embeddings"] = spec.tied and not scheme.quantizes_head
    if scheme.formats:
        published["quantization_config"] = _quantization_config(checkpoint, scheme)
    return published


def _quantization_config(checkpoint: Checkpoint, scheme: Scheme) -> Config:
    (format,) = scheme.distinct_formats
    floats = [
        tensor.module
        for part in entries(checkpoint, scheme).values()
        for tensor in part
        if len(tensor.shards) == 1 and tensor.shards[0].slices[0].tensor.is_layer_matrix
    ]
    group = _config_group(format)
    # vLLM's head is no `Linear`, so it is quantized only if it is named.
    if scheme.quantizes_head:
        group["targets"].append("lm_head")
    else:
        floats.append("lm_head")
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": group["format"],
        "config_groups": {"group_0": group},
        "ignore": floats,
    }


def _config_group(format: WeightFormat) -> Config:
    numbers = {
        "num_bits": format.bits,
        "type": "float" if format.element == "fp8" else "int",
        "symmetric": not format.zero_point,
    }
    grouping = {
        "strategy": "group" if format.group_size else "channel",
        "group_size": format.group_size,
    }
    per_token = numbers | {"strategy": "token", "dynamic": True}
    return {
        "targets": ["Linear"],
        "weights": numbers | grouping | {"dynamic": False},
        "input_activations": per_token if format.activations else None,
        "format": f"{numbers['type']}-quantized" if format.activations else "pack-quantized",
    }
