"""What an exported checkpoint holds: its config, and its tensors by their published names."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from shardwright.checkpoints import reading
from shardwright.checkpoints.convert import Checkpoint
from shardwright.models import tensors
from shardwright.models.families import family_of, llama, meta
from shardwright.models.families.family import Config, Origin
from shardwright.models.shards import Shard, Slice, stack
from shardwright.quantization.scheme import Scheme

_FORMATS = {"smoothquant": "int-quantized", "fp8": "float-quantized"}


@dataclass(frozen=True)
class Entry:
    """A published tensor: its values, and for a quantized one its scales and any zero points."""

    shards: list[Shard]
    transposed: bool


def entries(checkpoint: Checkpoint, scheme: Scheme) -> dict[str, list[Entry]]:
    """By part. Matrices that the family fuses get their rows back in its order."""
    spec, origins = checkpoint.spec, _origins(checkpoint)
    prefix = "model." if origins["q"].module.startswith("layers.") else "transformer."
    runs: dict[str, list[tuple[int, Slice]]] = {}
    for tensor in tensors.model_tensors(spec):
        if tensor.module == "logits" and spec.tied and not scheme.head:
            continue
        origin, view = origins[tensor.module], checkpoint.views[tensor.name]
        name = f"{prefix * (tensor.module != 'logits')}{origin.module.format(tensor.layer)}"
        rows, columns = range(view.shape[0]), range(reading.width_of(view))
        places = reading.stored_rows(replace(view, rows=origin.rows), rows)
        edges = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(rows)]
        runs.setdefault(f"{name}.{tensor.kind}", []).extend(
            (int(places[start]), Slice(tensor, rows[start:stop], columns))
            for start, stop in pairwise(edges)
        )
    found = []
    for name, placed in runs.items():
        slices = tuple(piece for _, piece in sorted(placed, key=lambda run: run[0]))
        first = slices[0].tensor
        transposed = origins[first.module].transposed and len(first.axes) == 2
        found.append((first.part, Entry(stack(name, slices, spec.dtype, scheme), transposed)))
    return {part: [entry for _, entry in own] for part, own in groupby(found, lambda one: one[0])}


def config(checkpoint: Checkpoint, scheme: Scheme) -> Config:
    spec, published = checkpoint.spec, checkpoint.config
    if spec.family == meta.MODEL_TYPE:
        published = llama.config_of(spec, spec.context) | {"architectures": ["LlamaForCausalLM"]}
    elif modernise := family_of(published).transformers_config:
        published = {k: v for k, v in modernise(published).items() if k != "auto_map"}
    published = {key: value for key, value in published.items() if key != "quantization_config"}
    published |= {"dtype": spec.dtype, "torch_dtype": spec.dtype}
    published["tie_word_embeddings"] = spec.tied and not scheme.head
    if scheme.method != "none":
        published["quantization_config"] = _quantization(checkpoint, scheme)
    return published


def _origins(checkpoint: Checkpoint) -> dict[str, Origin]:
    spec, config = checkpoint.spec, checkpoint.config
    named = (
        llama.NAMES if spec.family == meta.MODEL_TYPE else family_of(config).origins(spec, config)
    )
    return {module: Origin(at) if isinstance(at, str) else at for module, at in named.items()}


def _quantization(checkpoint: Checkpoint, scheme: Scheme) -> Config:
    numbers = {
        "num_bits": 8 // scheme.values_per_byte,
        "type": "float" if scheme.format == "fp8" else "int",
        "symmetric": not scheme.zero_points,
    }
    grouping = {
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
    }
    inputs = numbers | {"strategy": "token", "dynamic": True}
    floats = [
        entry.shards[0].name.removesuffix(".weight")
        for part in entries(checkpoint, scheme).values()
        for entry in part
        if len(entry.shards) == 1 and entry.shards[0].slices[0].tensor.is_layer_matrix
    ]
    layout = _FORMATS.get(scheme.method, "pack-quantized")
    group = {
        "targets": ["Linear"],
        "weights": numbers | grouping | {"dynamic": False},
        "input_activations": inputs if scheme.quantizes_activations else None,
        "format": layout,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": [*floats, *["lm_head"] * (not scheme.head)],
    }
