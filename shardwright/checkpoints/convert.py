"""From a source's config and headers to a spec and a view of each canonical tensor."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import get_args

from shardwright.checkpoints import names, pickles, quantized, safetensors, selection
from shardwright.checkpoints.source import Source
from shardwright.checkpoints.stored import Stored, View
from shardwright.formats.dtypes import Dtype
from shardwright.models.config import Corrections, ModelConfig, load_config, read_model
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config
from shardwright.models.families.registry import family_of
from shardwright.models.origins import Origin, Rows
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import TensorSpec
from shardwright.system.errors import ShardwrightError

_TOKENS, _LOGITS = "embedding.tokens.weight", "head.logits.weight"


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    config: Config
    """The text model's, as published, with the user's corrections and what was inferred."""
    views: dict[str, View]
    """By canonical name."""
    scheme: Scheme | None
    """For a source that is already quantized."""
    notes: tuple[str, ...]
    """What was guessed or left out, as sentences for the user."""


def open_checkpoint(source: Source, corrections: Corrections) -> Checkpoint:
    config_file = source.folder / source.selection.config
    selection.check_is_json(config_file)
    published = load_config(config_file)
    family = family_of(published)
    if source.selection.format == "meta":
        stored = _join_rank_files(source, family, published)
    else:
        stored = _merge_shards(source)
    _refuse_adapters(stored)
    notes = [*source.selection.notes, *_drop_skipped(stored, family)]

    shapes = {name: view.shape for name, view in stored.items() if view.shape}
    model = read_model(published, corrections, shapes, _usual_dtype(stored))
    spec, tensors = model.spec, model.spec.tensors()
    origins = {tensor.name: family.origin_of(tensor, model.config, spec) for tensor in tensors}
    used = {f"{origins[_LOGITS].module}.weight"}
    insists_on_tying = corrections.overrides.get("tie_word_embeddings")
    if spec.tied and not insists_on_tying and _has_own_head(stored, origins, model):
        spec = replace(spec, tied=False)
        notes.append(
            "Using the stored head, which differs from the embedding that the config ties it to. "
            "model.overrides.tie_word_embeddings=true uses the embedding."
        )
    if spec.tied:  # whichever of the two copies a file kept serves as both
        kept = _TOKENS if f"{origins[_TOKENS].module}.weight" in stored else _LOGITS
        origins[_TOKENS] = origins[_LOGITS] = origins[kept]

    views = {t.name: _view(t, origins[t.name], stored, model, corrections) for t in tensors}
    used |= {view.name for view in views.values()}
    scheme = None
    if described := quantized.described_format(model.config, spec.dtype):
        from shardwright.checkpoints.exactness import stored_scheme  # it needs numpy

        scheme = stored_scheme(spec, described, views, stored)
        used |= {name for v in views.values() if v.scales for name in quantized.companions(v)}
    if leftover := [name for name in stored if name not in used and not names.is_buffer(name)]:
        raise ShardwrightError(
            f"The checkpoint holds {leftover[0]}, which its config has no place for "
            f"({len(leftover)} such in all). Check that the config belongs to these weights."
        )
    return Checkpoint(spec, model.config, views, scheme, (*notes, *model.notes))


def _headers(source: Source) -> list[dict[str, Stored]]:
    reader = safetensors if source.selection.format == "safetensors" else pickles
    return [reader.read_header(source.folder / name) for name in source.selection.weights]


def _merge_shards(source: Source) -> dict[str, View]:
    merged: dict[str, View] = {}
    for header in _headers(source):
        for full_name, stored in header.items():
            if (name := names.bare_name(full_name)) in merged:
                first = merged[name].pieces[0].file.name
                raise ShardwrightError(f"{full_name} is in both {first} and {stored.file.name}.")
            merged[name] = View(name, (stored,))
    return merged


def _join_rank_files(source: Source, family: Family, config: Config) -> dict[str, View]:
    """Each file is one tensor-parallel rank: a slice of every matrix, and all the vectors."""
    headers, joined = _headers(source), {}
    for full_name, first in headers[0].items():
        name = names.bare_name(full_name)
        axis = family.split_axis(config, name, first.shape)
        if axis is None:
            joined[name] = View(name, (first,))
            continue
        pieces = tuple(header[full_name] for header in headers if full_name in header)
        kinds = {(piece.dtype, piece.shape[:axis], piece.shape[axis + 1 :]) for piece in pieces}
        if len(pieces) < len(headers) or len(kinds) > 1:
            raise ShardwrightError(
                f"The consolidated files disagree on {name}: they are not one set."
            )
        joined[name] = View(name, pieces, axis)
    return joined


def _refuse_adapters(stored: Mapping[str, View]) -> None:
    if name := next(filter(names.is_adapter, stored), None):
        raise ShardwrightError(
            f"The checkpoint holds a LoRA adapter that is not merged ({name}). Merge it with "
            "peft's merge_and_unload, save the result and build from there."
        )


def _drop_skipped(stored: dict[str, View], family: Family) -> Iterator[str]:
    """Remove what a text engine does not need, and say so once for each such thing."""
    dropped: Counter[str] = Counter()
    for prefix, what in family.skipped.items():
        for name in [name for name in stored if name.startswith(prefix)]:
            del stored[name]
            dropped[what] += 1
    return (
        f"Left out {what} ({count} tensors): only text is run." for what, count in dropped.items()
    )


def _usual_dtype(stored: Mapping[str, View]) -> str | None:
    matrices = (view for view in stored.values() if len(view.shape) == 2)
    dtypes = Counter(view.dtype for view in matrices if view.dtype in get_args(Dtype))
    return max(dtypes, key=dtypes.__getitem__, default=None)


def _has_own_head(
    stored: Mapping[str, View], origins: Mapping[str, Origin], model: ModelConfig
) -> bool:
    """Whether a model that calls itself tied stores a head that differs, as fine-tunes can."""
    if quantized.quantized_view(origins[_LOGITS].module, stored, model):
        return True
    head, tokens = (stored.get(f"{origins[name].module}.weight") for name in (_LOGITS, _TOKENS))
    if head is None or tokens is None or head.pieces == tokens.pieces:
        return False
    from shardwright.checkpoints.reading import equal  # it needs numpy

    return not equal(head, tokens)


def _view(
    tensor: TensorSpec,
    origin: Origin,
    stored: Mapping[str, View],
    model: ModelConfig,
    corrections: Corrections,
) -> View:
    shape, rows = tensor.shape, origin.rows
    view = quantized.quantized_view(origin.module, stored, model) if len(shape) == 2 else None
    view = view or _float_view(origin.name(tensor.kind), stored, origin.transposed)
    if origin.depthwise and len(view.shape) == 3 and view.shape[1] == 1:
        view = replace(view, pieces=tuple(piece.select(axis=1, index=0) for piece in view.pieces))
    by_vocab = tensor.name in (_TOKENS, _LOGITS)
    if by_vocab and corrections.vocab_size and view.shape[:1] > shape[:1]:
        rows = Rows(view.shape[0], 0, shape[:1], (1,))  # the user cuts off the padding
    expected = (rows.total if rows else shape[0], *shape[1:])
    if view.shape != expected:
        remedy = "Set model.vocab_size, or check" if by_vocab else "Check"
        raise ShardwrightError(
            f"{view.name} has the shape {view.shape}, but the config gives {expected}. "
            f"{remedy} that the config belongs to these weights and that no file is missing."
        )
    scales, zeros = (part and replace(part, rows=rows) for part in (view.scales, view.zeros))
    return replace(view, rows=rows, norm_head=origin.norm_head, scales=scales, zeros=zeros)


def _float_view(name: str, stored: Mapping[str, View], transposed: bool) -> View:
    if name not in stored:
        prefixed = next((other for other in stored if other.endswith(f".{name}")), None)
        remedy = "Check that none of its files is missing."
        if prefixed and ".layers." not in f".{prefixed}".removesuffix(name):
            remedy = f"It has {prefixed}: save it without the prefix {prefixed.removesuffix(name)}"
        raise ShardwrightError(f"The checkpoint lacks {name}. {remedy}")
    view = stored[name]
    if view.dtype not in get_args(Dtype):
        raise ShardwrightError(
            f"{name} is stored as {view.dtype}, with no scales in a form that is read here. If it "
            "is quantized, use the float checkpoint that it was made from."
        )
    return replace(view, pieces=tuple(p.transposed() for p in view.pieces)) if transposed else view
