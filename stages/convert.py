"""Read the config and the headers. No weight is copied."""

import shutil
from typing import Any

from shardwright.checkpoints import tokenizer_files
from shardwright.checkpoints.convert import open_checkpoint
from shardwright.checkpoints.source import Source
from shardwright.engines.artifacts import MODEL, SOURCE, VIEWS, Model
from shardwright.engines.folder import TOKENIZER
from shardwright.models.config import Corrections
from shardwright.models.tensors import parameter_count
from shardwright.pipelines.context import Context
from shardwright.system.files import read_json, write_json
from shardwright.tokenization.tokenizer import load_tokenizer


def run(context: Context, **corrections: Any) -> dict[str, Any]:
    source = read_json(context.inputs["download"].path / SOURCE, Source)
    checkpoint = open_checkpoint(source, Corrections(**corrections))
    tokenizer = tokenizer_files.describe(source.folder, source.extras, checkpoint.config)
    load_tokenizer(source.folder, tokenizer)  # a damaged one is named now, not after the build
    (context.output / TOKENIZER).mkdir(exist_ok=True)
    for name in source.extras:
        shutil.copyfile(source.folder / name, context.output / TOKENIZER / name)
    spec = checkpoint.spec
    write_json(context.output / MODEL, Model(source.name, source.revision, spec, tokenizer))
    write_json(context.output / VIEWS, checkpoint)
    return {
        "family": spec.family,
        "parameters": parameter_count(spec),
        "dtype": spec.dtype,
        "tokenizer": tokenizer.kind,
    }
