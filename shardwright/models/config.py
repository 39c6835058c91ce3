"""From a published config, and the user's corrections to it, to a ModelSpec."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from shardwright.checkpoints.quantized import described_scheme
from shardwright.formats.dtypes import Dtype
from shardwright.models.families import family_of, meta
from shardwright.models.families.family import Config
from shardwright.models.spec import ModelSpec
from shardwright.system import files
from shardwright.system.errors import ShardwrightError

CONFIG, PARAMS = "config.json", "params.json"

MAX_HEAD_DIM = 1 << 14
_MAX_CONFIG_BYTES = 4 << 20


@dataclass(frozen=True)
class Corrections:
    dtype: str = "auto"
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    vocab_size: int | None = None


def load_config(path: Path) -> Config:
    config: Config = files.read_json(path, Config, _MAX_CONFIG_BYTES)
    if path.name == PARAMS:
        params = config["model"] if isinstance(config.get("model"), dict) else config
        return {**params, "model_type": meta.MODEL_TYPE}
    return config


def corrected(config: Config, corrections: Corrections) -> Config:
    """The config with the corrections in it, and with rope in one of its two spellings."""
    config = dict(config)
    rope = config.pop("rope_parameters", None) or config.get("rope_scaling")
    if isinstance(rope, dict):
        shared = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config |= shared | {"rope_scaling": {k: v for k, v in rope.items() if k not in shared}}
    if corrections.rope_theta is not None:
        config["rope_theta"] = corrections.rope_theta
        if config.get("model_type") == "qwen":
            config["rotary_emb_base"] = corrections.rope_theta
    if corrections.rope_scaling is not None:
        config["rope_scaling"] = corrections.rope_scaling
    if corrections.vocab_size is not None:
        config["vocab_size"] = corrections.vocab_size
    return config


def model_spec(
    config: Config, corrections: Corrections, stored_dtype: str | None = None
) -> ModelSpec:
    """The spec of a corrected config. What the tensors hold outranks what the config says."""
    family = family_of(config)
    spec = family.spec(config)
    if spec.heads % spec.kv_heads or not 1 <= spec.head_dim <= MAX_HEAD_DIM:
        raise ShardwrightError(
            f"The model's config is not valid: a width of {spec.hidden} with {spec.heads} heads "
            f"and {spec.kv_heads} KV heads."
        )
    if spec.rope is None and (corrections.rope_theta or corrections.rope_scaling):
        raise ShardwrightError("This model has no rope. Remove model.rope_theta and rope_scaling.")
    named = (corrections.dtype, stored_dtype, config.get("dtype"), config.get("torch_dtype"))
    dtype = next((name for name in named if name in get_args(Dtype)), spec.dtype)
    return replace(spec, dtype=cast(Dtype, dtype), source_scheme=described_scheme(config))
