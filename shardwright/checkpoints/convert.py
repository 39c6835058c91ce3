"""From a source's config and headers to a spec and a view of each canonical tensor."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import get_args

from shardwright.checkpoints import pickles, quantized, safetensors, selection
from shardwright.checkpoints.source import Source
from shardwright.checkpoints.stored import Stored, View
from shardwright.formats.dtypes import Dtype
from shardwright.models import tensors
from shardwright.models.config import Corrections, corrected, load_config, model_spec
from shardwright.models.families import family_of
from shardwright.models.families.family import Config, Origin, Rows
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import Tensor
from shardwright.system.errors import ShardwrightError

_PREFIX = re.compile(r"^(model|transformer)\.")
_BUFFERS = re.compile(r"(inv_freq|rope\.freqs|\.attn\.(masked_)?bias|_cached|future_mask)$")


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    config: Config
    """As published, with the user's corrections."""
    views: dict[str, View]
    """By canonical name."""


def bare_name(name: str) -> str:
    return _PREFIX.sub("", name)


def open_checkpoint(source: Source, corrections: Corrections) -> Checkpoint:
    config_file = source.folder / source.selection.config
    selection.check_is_json(config_file)
    config = load_config(config_file)
    family = family_of(config)
    if source.selection.format == "meta":
        stored = _join_meta_files(source, config)
        config |= _meta_shapes(stored)
    else:
        stored = _merge_shards(source)
    config = corrected(config, corrections)
    matrices = (view for view in stored.values() if len(view.shape) == 2)
    dtypes = Counter(view.dtype for view in matrices if view.dtype in get_args(Dtype))
    spec = model_spec(config, corrections, max(dtypes, key=dtypes.__getitem__, default=None))
    origins = dict(family.origins(spec, config))
    if spec.tied and (
        quantized.quantized_view("lm_head", stored, config)
        or _has_own_head(stored, origins["tokens"])
    ):
        spec = replace(spec, tied=False)
    if spec.tied:
        # Whichever of the two copies a file kept serves as both.
        kept = origins["tokens"] if f"{origins['tokens']}.weight" in stored else origins["logits"]
        origins["tokens"] = origins["logits"] = kept
    views = {
        tensor.name: _view(tensor, origins[tensor.module], stored, spec, config, corrections)
        for tensor in tensors.model_tensors(spec)
    }
    used = {view.name for view in views.values()} | {"lm_head.weight"}
    if spec.source_scheme:
        from shardwright.checkpoints.exactness import stored_scheme

        spec = replace(spec, source_scheme=stored_scheme(spec, views, stored))
        used |= {name for v in views.values() if v.scales for name in quantized.companions(v)}
    if leftover := [name for name in stored if name not in used and not _BUFFERS.search(name)]:
        raise ShardwrightError(
            f"The checkpoint holds {leftover[0]}, which its config has no place for "
            f"({len(leftover)} such in all). Check that the config belongs to these weights."
        )
    return Checkpoint(spec, config, views)


def _headers(source: Source) -> list[dict[str, Stored]]:
    reader = safetensors if source.selection.format == "safetensors" else pickles
    return [reader.read_header(source.folder / name) for name in source.selection.weights]


def _merge_shards(source: Source) -> dict[str, View]:
    merged: dict[str, View] = {}
    for header in _headers(source):
        for full_name, stored in header.items():
            if (name := bare_name(full_name)) in merged:
                first = merged[name].pieces[0].file.name
                raise ShardwrightError(f"{full_name} is in both {first} and {stored.file.name}.")
            merged[name] = View(name, (stored,))
    return merged


def _join_meta_files(source: Source, config: Config) -> dict[str, View]:
    """Each of Meta's files is one tensor-parallel rank: a slice of every matrix, and all norms."""
    headers, joined = _headers(source), {}
    for name, first in headers[0].items():
        by_columns = name.endswith(("wo.weight", "w2.weight")) or (
            name == "tok_embeddings.weight" and first.shape[-1] != config.get("dim")
        )
        if len(first.shape) != 2:
            joined[name] = View(name, (first,))
            continue
        pieces = tuple(header[name] for header in headers if name in header)
        kinds = {(piece.dtype, piece.shape[not by_columns :: 2]) for piece in pieces}
        if len(pieces) < len(headers) or len(kinds) > 1:
            raise ShardwrightError(
                f"The consolidated files disagree on {name}: they are not one set."
            )
        joined[name] = View(name, pieces, axis=int(by_columns))
    return joined


def _meta_shapes(stored: dict[str, View]) -> Config:
    names = {
        "vocab_size": "tok_embeddings.weight",
        "ffn_dim": "layers.0.feed_forward.w1.weight",
        "stored_kv_rows": "layers.0.attention.wk.weight",
    }
    return {key: stored[name].shape[0] for key, name in names.items() if name in stored}


def _has_own_head(stored: dict[str, View], embedding: Origin | str) -> bool:
    """Whether a model that calls itself tied stores a head that differs, as fine-tunes can."""
    head, tokens = stored.get("lm_head.weight"), stored.get(f"{embedding}.weight")
    if head is None or tokens is None or head.pieces == tokens.pieces:
        return False
    from shardwright.checkpoints.reading import equal

    return not equal(head, tokens)


def _view(
    tensor: Tensor,
    origin: Origin | str,
    stored: dict[str, View],
    spec: ModelSpec,
    config: Config,
    corrections: Corrections,
) -> View:
    origin = Origin(origin) if isinstance(origin, str) else origin
    module, shape, rows = origin.module.format(tensor.layer), tensor.shape(spec), origin.rows
    view = quantized.quantized_view(module, stored, config) if len(shape) == 2 else None
    view = view or _float_view(f"{module}.{tensor.kind}", stored, origin.transposed)
    if tensor.axes[0] == "vocab" and corrections.vocab_size and view.shape[:1] > shape[:1]:
        rows = Rows(view.shape[0], 0, shape[:1], (1,))  # the user cuts off the padding
    expected = (rows.total if rows else shape[0], *shape[1:])
    if view.shape != expected:
        remedy = "Set model.vocab_size, or check" if tensor.axes[0] == "vocab" else "Check"
        raise ShardwrightError(
            f"{view.name} has the shape {view.shape}, but the config gives {expected}. "
            f"{remedy} that the config belongs to these weights and that no file is missing."
        )
    scales, zeros = (part and replace(part, rows=rows) for part in (view.scales, view.zeros))
    return replace(view, rows=rows, norm_head=origin.norm_head, scales=scales, zeros=zeros)


def _float_view(name: str, stored: dict[str, View], transposed: bool) -> View:
    if name not in stored:
        raise ShardwrightError(
            f"The checkpoint lacks {name}. Check that none of its files is missing."
        )
    view = stored[name]
    if view.dtype not in get_args(Dtype):
        raise ShardwrightError(
            f"{name} is stored as {view.dtype}, with no scales in a form that is read here. If it "
            "is quantized, use the float checkpoint that it was made from."
        )
    return replace(view, pieces=tuple(p.transposed() for p in view.pieces)) if transposed else view
