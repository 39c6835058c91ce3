"""The tokenizer's part of an export, which must tokenize, chat and stop as its source does."""

import shutil
from pathlib import Path
from typing import Any

from shardwright.system import files
from shardwright.tokenization.generation_config import GENERATION_CONFIG, end_ids
from shardwright.tokenization.spec import TokenizerSpec

EXPORT_TOKENIZER = "export-tokenizer"
"""In the convert stage's output: the files that transformers loaded the tokenizer from."""

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def model_config(config: dict[str, Any], spec: TokenizerSpec) -> dict[str, Any]:
    """With the token ids that the source left to its tokenizer. An export holds no code to map."""
    completed = {key: value for key, value in config.items() if key != "auto_map"}
    if config.get("bos_token_id") is None and spec.bos_id is not None:
        completed["bos_token_id"] = spec.bos_id
    if config.get("eos_token_id") is None and spec.end_ids:
        completed["eos_token_id"] = list(spec.end_ids) if spec.end_ids[1:] else spec.end_ids[0]
    return completed


def write_files(copies: Path, output: Path, config: dict[str, Any], spec: TokenizerSpec) -> None:
    """transformers stops only at the generation config's end tokens, so that gets all of them."""
    for name in files.files_under(copies):
        (output / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(copies / name, output / name)
    path = output / GENERATION_CONFIG
    if path.exists():
        generation = files.read_json(path, dict)
    else:
        generation = {key: config[key] for key in _TOKEN_IDS if key in config}
    if end_ids(generation, GENERATION_CONFIG) != set(spec.end_ids):
        files.write_json(path, generation | {"eos_token_id": spec.end_ids})
