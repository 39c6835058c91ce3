"""From a published config, and the user's corrections to it, to a ModelSpec."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast, get_args

from shardwright.formats.dtypes import Dtype
from shardwright.models.families import rope_config
from shardwright.models.families.family import Family, Shapes
from shardwright.models.families.keys import Config, unsupported
from shardwright.models.families.registry import family_of, with_model_type
from shardwright.models.spec import ModelSpec
from shardwright.system import files
from shardwright.system.errors import ShardwrightError, suggestion

MODELOPT_CONFIG = "hf_quant_config.json"
"""Older releases of NVIDIA's Model Optimizer describe their quantization only in this file."""

_MAX_CONFIG_BYTES = 4 << 20


@dataclass(frozen=True)
class Corrections:
    """A recipe's `model` settings that change how the config is read."""

    dtype: str = "auto"
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    vocab_size: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelConfig:
    spec: ModelSpec
    config: Config
    """The text model's, as published, with the user's corrections and what was inferred."""
    notes: tuple[str, ...]
    """Each guess, as a sentence for the user."""

    @property
    def family(self) -> Family:
        return family_of(self.config)


def load_config(path: Path) -> Config:
    config = with_model_type(path.name, files.read_json(path, Config, _MAX_CONFIG_BYTES))
    beside = path.with_name(MODELOPT_CONFIG)
    if beside.is_file() and not config.get("quantization_config"):
        config["quantization_config"] = files.read_json(beside, Config, _MAX_CONFIG_BYTES)
    return config


def read_model(
    published: Config,
    corrections: Corrections,
    shapes: Shapes | None = None,
    stored_dtype: str | None = None,
) -> ModelConfig:
    """`shapes` and `stored_dtype` are the tensors', if they are at hand."""
    family = family_of(published)
    config = _overridden(family, family.text_config(published), corrections.overrides)
    # Every class of transformers honours these two.
    if config.get("per_layer_config"):
        raise unsupported("per_layer_config", config["per_layer_config"])
    if not config.get("is_causal", True):
        raise unsupported("is_causal", config["is_causal"])

    notes = []
    for guess in family.infer(config, shapes or {}):
        config = config | {guess.key: guess.value}
        if guess.reason and not _is_corrected(guess.key, corrections):
            notes.append(
                f"Inferred {guess.key}={json.dumps(guess.value)}, because {guess.reason}. "
                f"model.overrides.{guess.key} sets it."
            )
    corrects_rope = corrections.rope_theta is not None or corrections.rope_scaling is not None
    if corrects_rope:
        config = family.with_rope(config, corrections.rope_theta, corrections.rope_scaling)
    if corrections.vocab_size is not None:
        config = config | {"vocab_size": corrections.vocab_size}

    spec = family.spec(config)
    if corrects_rope and spec.rope is None:
        raise ShardwrightError("This model has no rope. Remove model.rope_theta and rope_scaling.")
    if spec.rope and (note := rope_config.lost_theta(config, spec.rope)):
        notes.append(note)
    named = config.get("dtype") or config.get("torch_dtype")
    choices = (corrections.dtype, stored_dtype, named)
    dtype = next((name for name in choices if name in get_args(Dtype)), spec.dtype)
    if corrections.dtype == "auto" and named and named != dtype:
        notes.append(f"Using {dtype}, though the config says {named}. model.dtype sets it.")
    return ModelConfig(replace(spec, dtype=cast(Dtype, dtype)), config, tuple(notes))


def _overridden(family: Family, config: Config, overrides: Config) -> Config:
    known = {
        *config,
        *(key.name for kind in (family.keys, rope_config.RopeKeys) for key in fields(kind)),
    }
    for key in overrides.keys() - known:
        raise ShardwrightError(
            f"model.overrides.{key} is no key of this model's config. {suggestion(key, known)}"
        )
    if "model_type" in overrides:
        raise ShardwrightError("model.overrides cannot change the model_type.")
    return config | overrides


def _is_corrected(key: str, corrections: Corrections) -> bool:
    """Whether a correction replaces what was inferred."""
    if key == "vocab_size":
        return corrections.vocab_size is not None
    return key.startswith("rope_scaling") and corrections.rope_scaling is not None
