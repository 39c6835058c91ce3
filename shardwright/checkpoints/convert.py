"""From a source's config and headers to a spec and a view of each canonical tensor."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shardwright.checkpoints import names, pickles, quantized, safetensors, selection
from shardwright.checkpoints.adapters import Adapter
from shardwright.checkpoints.source import AdapterFiles, Source
from shardwright.checkpoints.stored import Stored, View
from shardwright.checkpoints.views import LOGITS, TOKENS, Finder, differ, joined
from shardwright.models.config import Corrections, load_config, read_model
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config
from shardwright.models.families.registry import family_of
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    config: Config
    """The text model's, as published, with the user's corrections and what was inferred."""
    views: Mapping[str, View]
    """By canonical name."""
    scheme: Scheme | None
    """For a source that is already quantized."""
    notes: tuple[str, ...]
    """What was guessed or left out, as sentences for the user."""
    adapter: AdapterFiles | None = None
    """The views have it merged."""


def open_checkpoint(
    source: Source, corrections: Corrections, adapter_files: AdapterFiles | None = None
) -> Checkpoint:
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
    spec, config = model.spec, model.config
    matrices = quantized.QuantizedMatrices(stored, model)
    finder = Finder(stored, matrices, cuts_vocab=bool(corrections.vocab_size))
    layouts = {t.name: family.origins_of(t, config, spec) for t in spec.tensors()}
    origins = {name: finder.layout(own) for name, own in layouts.items()}
    tokens, head = (origins[name].name("weight") for name in (TOKENS, LOGITS))
    insists_on_tying = corrections.overrides.get("tie_word_embeddings")
    if spec.tied and not insists_on_tying and _has_own_head(stored, tokens, head, matrices):
        spec = replace(spec, tied=False)
        notes.append(
            "Using the stored head, which differs from the embedding that the config ties it to. "
            "model.overrides.tie_word_embeddings=true uses the embedding."
        )
    adapter = adapter_files and Adapter(adapter_files, published)
    if adapter:
        spec = adapter.replace_tensors(stored, spec, tokens, head, notes)
        spec = replace(spec, vocab=corrections.vocab_size or spec.vocab)
        config = config | {"vocab_size": spec.vocab, "tie_word_embeddings": spec.tied}
    if spec.tied:  # whichever of the two copies a file kept serves as both
        kept = TOKENS if tokens in stored or matrices.has(tokens) else LOGITS
        origins[TOKENS] = origins[LOGITS] = origins[kept]
        layouts[TOKENS] = layouts[LOGITS] = layouts[kept]

    members = {t.name: finder.members(t, origins[t.name]) for t in spec.tensors()}
    found = [view for own in members.values() for view in own]
    notes += _check_leftovers(stored, found, head, is_quantized=matrices.description is not None)
    if adapter:
        members = {
            t.name: adapter.merged(t, layouts[t.name], members[t.name], spec.dtype)
            for t in spec.tensors()
        }
        adapter.check_all_used()
    scheme = None
    if matrices.description and matrices.description.formats:
        from shardwright.checkpoints import exactness  # it needs numpy

        exactness.check_matrices(found, stored)
        scheme, members = exactness.stored_scheme(spec, members)
        notes += exactness.notes(spec, members, matrices.description)
    views = {name: joined(own) for name, own in members.items()}
    return Checkpoint(spec, config, views, scheme, (*notes, *model.notes), adapter_files)


def _check_leftovers(
    stored: Mapping[str, View], found: Sequence[View], head: str, is_quantized: bool
) -> list[str]:
    """Returns notes on what is left out."""
    used, packed = {head, *(view.name for view in found)}, {v.name for v in found if v.scales}
    unused = [
        name
        for name in stored
        if not (name in used or quantized.is_companion(name, packed) or names.is_buffer(name))
    ]
    if leftover := [name for name in unused if not (is_quantized and quantized.is_kv_scale(name))]:
        raise ShardwrightError(
            f"The checkpoint holds {leftover[0]}, which its config has no place for "
            f"({len(leftover)} such in all). Check that the config belongs to these weights."
        )
    if not unused:
        return []
    return [
        "Left out the stored scales of the KV cache. With limits.kv_dtype=fp8, the engine finds "
        "one for each token and head."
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
    floats = {name: view for name, view in stored.items() if view.is_float and len(view.shape) == 2}
    weights = [view for name, view in floats.items() if name.endswith(".weight")]
    if weights and max(weights, key=lambda view: math.prod(view.shape)).dtype != "float32":
        # Routers may be float32 in a 16-bit model, and the most common floats in a quantized one.
        for name in (view.name for view in weights if view.dtype == "float32"):
            del floats[name]
    usual = (view for name, view in floats.items() if not quantized.is_fp8_scale(name, stored))
    dtypes = Counter(view.dtype for view in usual)
    return max(dtypes, key=dtypes.__getitem__, default=None)


def _has_own_head(
    stored: Mapping[str, View], tokens: str, head: str, matrices: quantized.QuantizedMatrices
) -> bool:
    """Whether a model that calls itself tied stores a head that differs, as fine-tunes can."""
    if matrices.has(head):
        return True
    return head in stored and tokens in stored and differ(stored[head], stored[tokens])
