"""generation_config.json: a model's end tokens and its sampling defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization.spec import SamplingDefaults

GENERATION_CONFIG = "generation_config.json"

# Settings that change what transformers generates and that we lack, each with its neutral value.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


@dataclass(frozen=True)
class GenerationConfig:
    end_ids: set[int]
    sampling: SamplingDefaults
    not_applied: list[str]


def read(folder: Path) -> GenerationConfig:
    """A folder without the file gives no end tokens and no defaults."""
    path = folder / GENERATION_CONFIG
    stored = files.read_json(path, dict) if path.exists() else {}
    given = {key: value for key, value in stored.items() if value is not None}
    renamed = {"max_tokens": given.get("max_new_tokens"), "stop": given.get("stop_strings")}
    if given.get("do_sample") is False:
        renamed["temperature"] = 0
    try:
        sampling = msgspec.convert(given | renamed, SamplingDefaults, strict=False)
    except msgspec.ValidationError as error:
        raise ShardwrightError(f"{GENERATION_CONFIG} is not valid: {error}. Correct it.") from None
    not_applied = [key for key, off in _NOT_APPLIED.items() if given.get(key, off) != off]
    return GenerationConfig(end_ids(given, GENERATION_CONFIG), sampling, not_applied)


def end_ids(config: dict[str, Any], name: str) -> set[int]:
    """The `eos_token_id` of a model's config or of a generation config."""
    try:
        ids = msgspec.convert(config.get("eos_token_id"), int | list[int] | None)
    except msgspec.ValidationError as error:
        raise ShardwrightError(f"eos_token_id in {name} is not valid: {error}.") from None
    listed = [ids] if isinstance(ids, int) else ids or []
    return {token for token in listed if token >= 0}
