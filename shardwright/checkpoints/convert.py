"""From a source's config and headers to a spec and a view of each canonical tensor."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import get_args

from shardwright.checkpoints import names, pickles, quantized, safetensors, selection
from shardwright.checkpoints.source import Source
from shardwright.checkpoints.stored import Stored, View
from shardwright.checkpoints.views import LOGITS, TOKENS, Finder, joined
from shardwright.formats.dtypes import Dtype
from shardwright.models.config import Corrections, load_config, read_model
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config
from shardwright.models.families.registry import family_of
from shardwright.models.origins import Origin
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError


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
    notes = [*source.selection.notes, *_drop_skipped(stored, published, source.selection)]

    shapes = {name: view.shape for name, view in stored.items() if view.shape}
    model = read_model(published, corrections, shapes, _usual_dtype(stored))
    spec, tensors = model.spec, model.spec.tensors()
    matrices = quantized.QuantizedMatrices(stored, model)
    finder = Finder(stored, matrices, cuts_vocab=bool(corrections.vocab_size))
    origins = {t.name: finder.layout(family.origins_of(t, model.config, spec)) for t in tensors}
    used = {f"{origins[LOGITS].module}.weight"}
    insists_on_tying = corrections.overrides.get("tie_word_embeddings")
    if spec.tied and not insists_on_tying and _has_own_head(stored, origins, matrices):
        spec = replace(spec, tied=False)
        notes.append(
            "Using the stored head, which differs from the embedding that the config ties it to. "
            "model.overrides.tie_word_embeddings=true uses the embedding."
        )
    if spec.tied:  # whichever of the two copies a file kept serves as both
        kept = TOKENS if f"{origins[TOKENS].module}.weight" in stored else LOGITS
        origins[TOKENS] = origins[LOGITS] = origins[kept]

    members = {tensor.name: finder.members(tensor, origins[tensor.name]) for tensor in tensors}
    views = {name: joined(own) for name, own in members.items()}
    found = [view for own in members.values() for view in own]
    used |= {view.name for view in found}
    scheme = None
    if matrices.format:
        from shardwright.checkpoints.exactness import stored_scheme  # it needs numpy

        scheme = stored_scheme(spec, matrices.format, members, stored)
    leftover = _unused(stored, used, found)
    if leftover:
        raise ShardwrightError(
            f"The checkpoint holds {leftover[0]}, which its config has no place for "
            f"({len(leftover)} such in all). Check that the config belongs to these weights."
        )
    return Checkpoint(spec, model.config, views, scheme, (*notes, *model.notes))


def _unused(stored: Mapping[str, View], used: set[str], found: Iterable[View]) -> list[str]:
    modules = {view.name.removesuffix(".weight") for view in found if view.scales}
    return [
        name
        for name in stored
        if not (name in used or quantized.is_companion(name, modules) or names.is_buffer(name))
    ]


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


def _drop_skipped(
    stored: dict[str, View], config: Config, chosen: selection.Selection
) -> Iterator[str]:
    """Remove what a text engine does not need, and say so once for each such thing."""
    dropped = Counter(chosen.skipped)
    for name, what in selection.skipped_tensors(stored, config).items():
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
    stored: Mapping[str, View], origins: Mapping[str, Origin], matrices: quantized.QuantizedMatrices
) -> bool:
    """Whether a model that calls itself tied stores a head that differs, as fine-tunes can."""
    if matrices.has(origins[LOGITS].module):
        return True
    head, tokens = (stored.get(f"{origins[name].module}.weight") for name in (LOGITS, TOKENS))
    if head is None or tokens is None or head.pieces == tokens.pieces:
        return False
    from shardwright.checkpoints.reading import equal  # it needs numpy

    return not equal(head, tokens)
