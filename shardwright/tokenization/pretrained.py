"""A checkpoint's tokenizer as transformers' `AutoTokenizer` loads it, with no remote code."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import transformers
from transformers.models.auto import tokenization_auto

from shardwright.models.families.tokenizers import (
    AUTO_TOKENIZER_OPTIONS,
    SENTENCEPIECE_ADDS_BOS,
    TIKTOKEN_CLASSES,
    TIKTOKEN_FILES,
)
from shardwright.system import files
from shardwright.tokenization import readers
from shardwright.tokenization.spec import TOKENIZER_FILE

_SETTINGS = "tokenizer_config.json"
_GENERIC_CLASS = "PreTrainedTokenizerFast"
"""It takes tokenizer.json as it is. A family's class keeps only the vocabulary and the merges."""

_CONFIG_KEYS = ("model_name", "tokenizer_class", "transformers_version")


@dataclass
class Pretrained:
    tokenizer: Any
    """A `transformers.TokenizersBackend`. None if nothing says how the vocabulary splits text."""
    end_tokens: tuple[str, ...] = ()
    """Besides its `eos_token`."""
    notes: list[str] = field(default_factory=list)


class _Model(msgspec.Struct):
    type: str | None = None


class _Outline(msgspec.Struct):
    """A tokenizer.json without its vocabulary."""

    model: _Model


def load(folder: Path, vocabulary: str, config: dict[str, Any], name: str) -> Pretrained:
    """`folder` holds copies of the files. They are rewritten where transformers would misread them.

    `config` is the model's, and `name` its Hub id or path: both bear on the choice of a class.
    """
    path, model_type = folder / _SETTINGS, config["model_type"]
    stored = files.read_json(path, dict) if path.exists() else {}
    settings = {key: value for key, value in stored.items() if key != "auto_map"}
    class_name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    declared = _class_named(class_name)
    usual = _class_named(tokenization_auto.TOKENIZER_MAPPING_NAMES.get(model_type))
    if vocabulary == "vocab.json" and not _reads_merges(declared or usual):
        note = f"vocab.json is not used: {_SETTINGS} names no tokenizer_class that reads it."
        return Pretrained(None, notes=[note])

    result = Pretrained(None)
    if not declared and (own := _read_own_format(folder / vocabulary, model_type, settings)):
        roles, result.end_tokens = own
        settings = roles | settings | {"tokenizer_class": _GENERIC_CLASS}
    elif class_name and not declared:
        settings["tokenizer_class"] = _GENERIC_CLASS
        result.notes.append(f"{vocabulary} is read without {class_name}, whose code is never run.")
    if settings != stored:
        files.write_json(path, settings)

    result.tokenizer = _auto_tokenizer(folder, config, name)
    if not declared and vocabulary == TOKENIZER_FILE and _misread(folder, result.tokenizer):
        result.notes.append(
            f"{TOKENIZER_FILE} is used as it is: no tokenizer_class is named, and the usual one "
            f"for this model, {type(result.tokenizer).__name__}, would misread it."
        )
        files.write_json(path, settings | {"tokenizer_class": _GENERIC_CLASS})
        result.tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    result.notes += _surprises(result.tokenizer, vocabulary, settings)
    return result


def _surprises(tokenizer: Any, vocabulary: str, settings: dict[str, Any]) -> Iterator[str]:
    bos = tokenizer.bos_token_id
    unstated = vocabulary.endswith(".model") and "add_bos_token" not in settings
    if unstated and bos is not None and bos not in tokenizer.encode(""):
        yield (
            "Prompts get no BOS token, as in transformers. If the model expects one, set "
            f'"add_bos_token": true in {_SETTINGS}.'
        )
    if settings.get("sanitize_control_tokens"):
        yield "sanitize_control_tokens is not applied: a special token in a message acts as one."


def _class_named(name: str | None) -> Any:
    """None for a class that only the checkpoint's own code defines."""
    return tokenization_auto.tokenizer_class_from_name(name) if name else None


def _reads_merges(tokenizer_class: Any) -> bool:
    return "merges_file" in getattr(tokenizer_class, "vocab_files_names", ())


def _read_own_format(
    path: Path, model_type: str, settings: dict[str, Any]
) -> tuple[readers.SpecialTokens, tuple[str, ...]] | None:
    """Replace a file that transformers cannot complete by a tokenizer.json.

    Returns its special tokens and its end tokens, or None for a file that is left to transformers.
    """
    end_tokens: tuple[str, ...] = ()
    complete = path.suffix == ".model" and settings.get("added_tokens_decoder")
    pattern = TIKTOKEN_CLASSES.get(settings.get("tokenizer_class", ""))
    roles: readers.SpecialTokens = {}
    if pattern and readers.is_tiktoken(path):
        tokenizer = readers.read_numbered_tiktoken(path, pattern, settings)
    elif path.name in TIKTOKEN_FILES and readers.is_tiktoken(path) and not complete:
        tokenizer, roles = readers.read_tiktoken(path, TIKTOKEN_FILES[path.name])
        end_tokens = TIKTOKEN_FILES[path.name].end_tokens
    elif path.suffix == ".model" and model_type in SENTENCEPIECE_ADDS_BOS:
        add_bos = settings.get("add_bos_token", SENTENCEPIECE_ADDS_BOS[model_type])
        tokenizer, roles = readers.read_sentencepiece(path, add_bos)
    else:
        return None
    path.with_name(TOKENIZER_FILE).write_bytes(tokenizer.to_str().encode())
    path.unlink()
    return roles, end_tokens


def _auto_tokenizer(folder: Path, config: dict[str, Any], name: str) -> Any:
    keys = {key: config[key] for key in _CONFIG_KEYS if config.get(key) is not None}
    model_type = config["model_type"]
    if model_type in transformers.CONFIG_MAPPING:
        model_config = transformers.AutoConfig.for_model(model_type, **keys)
    else:
        model_config = transformers.PreTrainedConfig(**keys)
    model_config.name_or_path = name
    # The tokenizer reads config.json again, to see whether to correct its split pattern.
    files.write_json(path := folder / "config.json", keys | {"model_type": model_type})
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder,
            config=model_config,
            trust_remote_code=False,
            local_files_only=True,
            **AUTO_TOKENIZER_OPTIONS,
        )
    finally:
        path.unlink()
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise ValueError(f"{type(tokenizer).__name__} has no form as a {TOKENIZER_FILE}")
    return tokenizer


def _misread(folder: Path, loaded: Any) -> bool:
    """Whether the class that transformers guessed has the wrong algorithm or the wrong alphabet."""
    stored = msgspec.json.decode((folder / TOKENIZER_FILE).read_bytes(), type=_Outline)
    if stored.model.type not in (None, type(loaded.backend_tokenizer.model).__name__):
        return True
    probe = "a b"
    try:
        ids = loaded.encode(probe)
    except Exception:  # the library's only error class: here, for an unknown token that is missing
        return True
    return bool(loaded.decode(ids, skip_special_tokens=True).strip() != probe)
