"""Read the config and the headers, and convert the tokenizer. No weight is copied."""

from importlib import metadata
from typing import Any

from shardwright.checkpoints import tokenizer_files
from shardwright.checkpoints.convert import open_checkpoint
from shardwright.checkpoints.source import Source
from shardwright.engines.artifacts import MODEL, SOURCE, VIEWS, Inputs, Model
from shardwright.engines.folder import TOKENIZER
from shardwright.models.config import Corrections
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.system.files import read_json, write_json
from shardwright.tokenization import conversion
from shardwright.tokenization.exported import EXPORT_TOKENIZER


def survey(inputs: Inputs, memory: int, **corrections: Any) -> Survey:
    """Versions of transformers read the same tokenizer files differently."""
    return Survey(identity=[metadata.version(name) for name in ("transformers", "tokenizers")])


def run(context: Context, **corrections: Any) -> dict[str, Any]:
    source = read_json(context.inputs["download"].path / SOURCE, Source)
    checkpoint = open_checkpoint(source, Corrections(**corrections))
    tokenizer_files.check_downloaded(source.folder, source.extras)
    with conversion.torch_hidden():
        converted = conversion.convert(
            source.folder,
            source.extras,
            config=checkpoint.config,
            name=source.name,
            copies=context.output / EXPORT_TOKENIZER,
        )
    if converted.tokenizer:
        converted.tokenizer.save(context.output / TOKENIZER)
    spec = checkpoint.spec
    model = Model(source.name, source.revision, spec, converted.spec, checkpoint.scheme)
    write_json(context.output / MODEL, model)
    write_json(context.output / VIEWS, checkpoint)
    return {
        "family": spec.family,
        "parameters": spec.parameter_count,
        "dtype": spec.dtype,
        "tokenizer": converted.spec.source,
        "notes": [*checkpoint.notes, *converted.notes],
    }
