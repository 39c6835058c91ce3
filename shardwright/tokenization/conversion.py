"""From a checkpoint's tokenizer files to what an engine stores: tokenizer.json and a spec."""

import codecs
import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shardwright.models.families.tokenizers import VOCABULARY_FILES
from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import generation_config
from shardwright.tokenization.spec import TokenizerSpec
from shardwright.tokenization.tokenizer import Tokenizer

_NO_TOKENIZER = (
    "No tokenizer was found beside the weights, so the engine takes only token ids, and is checked "
    "on them. For text, add tokenizer.json or tokenizer.model and build again."
)
_ENVIRONMENT = {
    "TIKTOKEN_CACHE_DIR": "",  # or it keeps a copy of each file by path, and never reads it again
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


@dataclass(frozen=True)
class Converted:
    tokenizer: Tokenizer | None
    spec: TokenizerSpec
    notes: list[str]
    """What the user should know about how the files were read."""


def convert(
    source: Path, names: Collection[str], config: dict[str, Any], name: str, copies: Path
) -> Converted:
    """Read the files `names` of the model whose config and Hub id or path are given.

    `copies` is left with a tokenizer that transformers loads as this one, for an export.
    """
    _copy(source, names, copies)
    config = (config.get("text_config") or {}) | {k: v for k, v in config.items() if v is not None}
    generation = generation_config.read(copies)
    end_ids = generation.end_ids | generation_config.end_ids(config, "the model's config")
    spec = TokenizerSpec(end_ids=tuple(sorted(end_ids)), sampling=generation.sampling)
    notes = []
    if generation.not_applied:
        notes.append(
            f"Not applied from the generation config: {', '.join(generation.not_applied)}."
        )
    vocabulary = next((file for file in VOCABULARY_FILES if file in names), None)
    if vocabulary is None or (vocabulary == "vocab.json" and "merges.txt" not in names):
        return _without_tokenizer(spec, notes)

    with library_settings():
        from shardwright.tokenization import pretrained  # transformers takes a second to import

        try:
            loaded = pretrained.load(copies, vocabulary, config, name)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # a damaged file raises anything, also a bare Exception
            cause = str(error).replace(str(copies), str(source)).strip().partition("\n")[0]
            raise ShardwrightError(
                f"The tokenizer in {source} ({vocabulary}) cannot be read: "
                f"{cause[:300].rstrip('.')}. Download its files again."
            ) from None
    notes += loaded.notes
    if loaded.tokenizer is None:
        return _without_tokenizer(spec, notes)
    spec = _describe(loaded.tokenizer, loaded.end_tokens, replace(spec, source=vocabulary))
    backend = loaded.tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return Converted(Tokenizer(backend, spec), spec, notes)


def convert_at_load(folder: Path, spec: TokenizerSpec) -> Converted:
    """For an engine of format 1. Nothing is written to it."""
    config = {"model_type": spec.unconverted, "eos_token_id": list(spec.end_ids)}
    with TemporaryDirectory() as copies:
        return convert(folder, list(files.files_under(folder)), config, "", Path(copies))


@contextlib.contextmanager
def torch_hidden() -> Iterator[None]:
    """Keep transformers from importing torch, which costs it seconds and 250 MB.

    transformers then believes for the rest of the process that torch is not installed.
    """
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        yield
    finally:
        if modules["torch"] is None:
            del modules["torch"]


def _without_tokenizer(spec: TokenizerSpec, notes: list[str]) -> Converted:
    sampling = replace(spec.sampling, stop=None)  # there will be no text to find it in
    return Converted(None, replace(spec, sampling=sampling), [*notes, _NO_TOKENIZER])


def _describe(tokenizer: Any, end_tokens: tuple[str, ...], spec: TokenizerSpec) -> TokenizerSpec:
    templates = tokenizer.chat_template or {}
    ends = {tokenizer.eos_token_id, *map(tokenizer.backend_tokenizer.token_to_id, end_tokens)}
    return replace(
        spec,
        bos_id=tokenizer.bos_token_id,
        end_ids=tuple(sorted({*spec.end_ids, *ends} - {None})),
        special_tokens=tokenizer.special_tokens_map,
        split_special_tokens=bool(tokenizer.split_special_tokens),
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
    )


def _copy(source: Path, names: Collection[str], target: Path) -> None:
    """Without the byte order marks that some editors add, at which transformers fails."""
    for name in names:
        path = source / name
        if path.suffix in (".json", ".jinja", ".txt"):
            files.read_text(path, files.MAX_JSON_BYTES)  # names a file that is not UTF-8
        if path.suffix == ".json" and not name.startswith(("tokenizer.", *VOCABULARY_FILES)):
            files.read_json(path, dict)  # transformers would not say which file is damaged
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))


@contextlib.contextmanager
def library_settings() -> Iterator[None]:
    before = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
    os.environ.update(_ENVIRONMENT)
    try:
        yield
    finally:
        for name in _ENVIRONMENT:
            del os.environ[name]
        os.environ.update(before)
