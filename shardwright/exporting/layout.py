"""What an exported checkpoint holds: its config, and its tensors by their published names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from shardwright.checkpoints import reading
from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.stored import View
from shardwright.exporting import compressed_tensors, mxfp4
from shardwright.formats.floats import Array
from shardwright.formats.weights import WeightFormat
from shardwright.models.families.keys import Config
from shardwright.models.families.registry import family_of
from shardwright.models.origins import Origin
from shardwright.models.scheme import Scheme
from shardwright.models.shards import Shard, stack
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import Slice, TensorSpec

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class ExportedTensor:
    shards: list[Shard]
    """Its values, and for a quantized matrix its scales and any zero points."""
    origins: list[Origin]
    """Of the canonical tensors in it. If it `is_rearranged`, each is one whole slice."""

    @property
    def module(self) -> str:
        return self.shards[0].name.rpartition(".")[0]


def is_rearranged(origin: Origin) -> bool:
    """Whether the file holds something else than the rows of some slices in turn."""
    return origin.stacked or origin.transposed


def entries(checkpoint: Checkpoint, scheme: Scheme) -> dict[str, list[ExportedTensor]]:
    """By part. Matrices that the family fuses get their rows back in its order."""
    spec = checkpoint.spec
    family, config = family_of(checkpoint.config).exported(checkpoint.config, spec)
    apart = quantizes_experts(spec, scheme) and not is_published_mxfp4(checkpoint, scheme)
    members: dict[str, list[tuple[Slice, Origin]]] = {}  # by published name
    for tensor in spec.tensors():
        if tensor.role == "head" and spec.tied and not scheme.quantizes_head:
            continue
        layouts = family.origins_of(tensor, config, spec)
        origin = next(one for one in layouts if not (apart and one.stacked))
        prefix = "" if tensor.role == "head" else family.exported_prefix
        for piece, own in _pieces(tensor, origin):
            members.setdefault(f"{prefix}{own.name(tensor.kind)}", []).append((piece, own))
    parts: dict[str, list[ExportedTensor]] = {}
    for name, placed in members.items():
        slices, origins = [piece for piece, _ in placed], [origin for _, origin in placed]
        if not is_rearranged(origins[0]):
            slices = _in_published_order(placed)
        exported = ExportedTensor(stack(name, slices, spec.dtype, scheme), origins)
        parts.setdefault(slices[0].tensor.part, []).append(exported)
    return parts


def quantizes_experts(spec: ModelSpec, scheme: Scheme) -> bool:
    """compressed-tensors has no form for stacked experts, so each is then a module of its own."""
    return any(tensor.experts and scheme.format_of(tensor) for tensor in spec.tensors())


def is_published_mxfp4(checkpoint: Checkpoint, scheme: Scheme) -> bool:
    """Whether just the experts are MXFP4, in a family that stacks them as that format expects."""
    spec, config = checkpoint.spec, checkpoint.config
    experts = [tensor for tensor in spec.tensors() if tensor.experts and tensor.is_layer_matrix]
    return (
        [format.name for format in scheme.distinct_formats] == ["mxfp4"]
        and scheme.formats.keys() == {tensor.stored_name for tensor in experts}
        and family_of(config).origin_of(experts[0], config, spec).transposed
    )


def notes(checkpoint: Checkpoint, scheme: Scheme) -> list[str]:
    """What whoever loads the export has to know."""
    family = family_of(checkpoint.config)
    is_w8a8 = any(format.activations == "int8" for format in scheme.distinct_formats)
    loads = (family.loads_separate_experts and not is_w8a8) or is_published_mxfp4(
        checkpoint, scheme
    )
    if loads or not quantizes_experts(checkpoint.spec, scheme):
        return []
    whose = "SmoothQuant" if family.loads_separate_experts else family.title
    return [
        f"transformers does not load {whose}'s quantized experts. For transformers, export with "
        """quantize.ignore='["*.expert_*"]'."""
    ]


def published_rows(piece: Slice, origin: Origin) -> Array:
    """For each of the slice's rows, its number in the published tensor, or in one expert's."""
    return reading.stored_rows(View(origin.module, (), rows=origin.rows), piece.rows)


def _pieces(tensor: TensorSpec, origin: Origin) -> Iterator[tuple[Slice, Origin]]:
    """The whole tensor, or each of its experts if they are stored one by one."""
    rows, columns = range(tensor.member_shape[0]), range(math.prod(tensor.shape[1:]))
    if origin.stacked or not tensor.experts:
        yield Slice(tensor, rows, columns, range(tensor.experts or 1)), origin
        return
    for expert in range(tensor.experts):
        yield Slice(tensor, rows, columns, range(expert, expert + 1)), origin.of_expert(expert)


def _in_published_order(placed: list[tuple[Slice, Origin]]) -> list[Slice]:
    if len(placed) == 1 and placed[0][1].rows is None:
        return [placed[0][0]]
    runs = {}  # by their first published row
    for piece, origin in placed:
        places = published_rows(piece, origin)
        edges = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(places)]
        for start, stop in pairwise(edges):
            runs[int(places[start])] = replace(piece, rows=piece.rows[start:stop])
    return [runs[row] for row in sorted(runs)]


def config(checkpoint: Checkpoint, scheme: Scheme) -> Config:
    spec = checkpoint.spec
    _, published = family_of(checkpoint.config).exported(checkpoint.config, spec)
    published = {key: value for key, value in published.items() if key not in _QUANTIZATION_KEYS}
    published |= {"dtype": spec.dtype, "torch_dtype": spec.dtype}
    published["tie_word_embeddings"] = spec.tied and not scheme.quantizes_head
    if scheme.formats:
        published["quantization_config"] = _quantization_config(checkpoint, scheme)
    return published


def float_modules(checkpoint: Checkpoint, scheme: Scheme) -> list[str]:
    """The layers' linear modules that are not quantized, routers among them."""
    modules = []
    for entry in chain.from_iterable(entries(checkpoint, scheme).values()):
        tensor, origin = entry.shards[0].slices[0].tensor, entry.origins[0]
        is_matrix = tensor.role in ("linear", "parameter") and len(tensor.shape) == 2
        if not is_matrix or origin.depthwise or scheme.format_of(tensor):
            continue
        # vLLM looks up stacked experts by the names that they would have one by one.
        modules.append(r"re:.*\.experts\..*" if origin.stacked else entry.module)
    return list(dict.fromkeys(modules))


def _quantization_config(checkpoint: Checkpoint, scheme: Scheme) -> Config:
    if is_published_mxfp4(checkpoint, scheme):
        return mxfp4.quantization_config(float_modules(checkpoint, scheme))
    modules: dict[WeightFormat, dict[str, int]] = {}
    for entry in chain.from_iterable(entries(checkpoint, scheme).values()):
        tensor = entry.shards[0].slices[0].tensor
        if format := scheme.format_of(tensor):
            modules.setdefault(format, {})[entry.module] = tensor.shape[1]
    return compressed_tensors.quantization_config(modules, float_modules(checkpoint, scheme))
