"""Read the config and the headers, and convert the tokenizer. No weight is copied."""

import contextlib
import gc
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from shardwright.checkpoints import saved_views, tokenizer_files
from shardwright.checkpoints import source as sources
from shardwright.checkpoints.convert import open_checkpoint
from shardwright.engines.artifacts import CORRECTIONS, MODEL, SOURCE, Inputs, Model
from shardwright.engines.folder import TOKENIZER
from shardwright.models.config import Corrections
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.system.files import read_json, write_json
from shardwright.tokenization import conversion
from shardwright.tokenization.exported import EXPORT_TOKENIZER


def survey(inputs: Inputs, memory: int, adapter: str | None = None, **corrections: Any) -> Survey:
    """Versions of transformers read the same tokenizer files differently."""
    versions = [metadata.version(name) for name in ("transformers", "tokenizers")]
    return Survey(identity=[versions, adapter and sources.identify_adapter(adapter)])


def run(context: Context, adapter: str | None = None, **corrections: Any) -> dict[str, Any]:
    """An adapter is fetched here, so that all adapters of one base share its download stage."""
    source = read_json(context.inputs["download"].path / SOURCE, sources.Source)
    adapter_files = source.adapter
    if adapter:
        if adapter_files:
            raise sources.two_adapters()
        adapter_files = sources.fetch_adapter(adapter, context.progress)
        context.watch(adapter_files.paths)
    gc.disable()  # its passes over the views of 100,000 tensors would find nothing to free
    try:
        checkpoint = open_checkpoint(source, Corrections(**corrections), adapter_files)
    finally:
        gc.enable()
    folder, extras = source.folder, source.extras
    tokenizer_files.check_downloaded(folder, extras)
    if adapter_files and adapter_files.extras:
        tokenizer_files.check_downloaded(adapter_files.folder, adapter_files.extras)
        paths = (
            {name: one.folder / name for name in one.extras} for one in (source, adapter_files)
        )
        folder, extras = context.scratch, tokenizer_files.overlay(context.scratch, *paths)
    with conversion.torch_hidden(), _collector_paused():
        converted = conversion.convert(
            folder,
            extras,
            config=checkpoint.config,
            name=source.name,
            copies=context.output / EXPORT_TOKENIZER,
        )
    if converted.tokenizer:
        converted.tokenizer.save(context.output / TOKENIZER)
    spec = checkpoint.spec
    merged = f"{adapter_files.name}@{adapter_files.revision}" if adapter_files else None
    model = Model(source.name, source.revision, spec, converted.spec, checkpoint.scheme, merged)
    write_json(context.output / MODEL, model)
    saved_views.save(checkpoint, context.output)
    write_json(context.output / SOURCE, source)  # validate reads the source for itself
    write_json(context.output / CORRECTIONS, Corrections(**corrections))
    metrics: dict[str, Any] = {
        "family": spec.family,
        "parameters": spec.parameter_count,
        "dtype": spec.dtype,
        "tokenizer": converted.spec.source,
        "notes": [*checkpoint.notes, *converted.notes],
    }
    if adapter_files:
        metrics["adapter"] = {"name": adapter_files.name, "revision": adapter_files.revision}
        metrics["notes"].insert(0, f"Merged the adapter {adapter_files.name}.")
    return metrics


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing transformers makes many objects and frees none."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
