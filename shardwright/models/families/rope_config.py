"""From a config's rope keys, in any of their spellings, to a Rope."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta

from shardwright.models.families.keys import Config, read_config, unsupported
from shardwright.models.rope import QueryScaling, Rope
from shardwright.system.errors import ShardwrightError, suggestion

DEFAULT_THETA = 10000.0

TYPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "proportional": ("factor", "partial_rotary_factor"),
}
"""What each type of scaling reads. As in transformers, it ignores the other types' keys."""

# These bounds are far from any real model's values, and short of where the frequencies overflow.
_Factor = Annotated[float, Meta(ge=1e-6, le=1e9)]
_Weight = Annotated[float, Meta(ge=0, le=1e9)]


@dataclass(frozen=True)
class RopeKeys:
    """The keys at the top of a config."""

    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = DEFAULT_THETA
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None


@dataclass(frozen=True)
class _Parameters:
    rope_theta: Annotated[float, Meta(gt=1, le=1e18)]
    original_max_position_embeddings: Annotated[int, Meta(ge=2, le=1 << 24)]
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: _Factor | None = None
    attention_factor: _Factor | None = None
    low_freq_factor: _Factor = 1.0
    high_freq_factor: _Factor = 4.0
    beta_fast: _Factor = 32.0
    beta_slow: _Factor = 1.0
    truncate: bool | None = True
    mscale: _Weight = 0.0
    mscale_all_dim: _Weight = 0.0
    short_factor: tuple[_Factor, ...] = ()
    long_factor: tuple[_Factor, ...] = ()


@dataclass(frozen=True)
class _QueryScalingKeys:
    llama_4_scaling_beta: _Weight
    original_max_position_embeddings: Annotated[int, Meta(ge=1, le=1 << 24)]


def rope_parameters(config: Config) -> Config:
    """The one mapping that transformers makes of the keys.

    `rope_scaling` replaces `rope_parameters` whole, and the keys at the top fill its gaps.
    """
    keys = read_config(config, RopeKeys)
    given = keys.rope_scaling or keys.rope_parameters or {}
    if any(isinstance(value, dict) for value in given.values()):
        raise unsupported("rope_parameters", given)
    parameters: Config = {"rope_theta": keys.rope_theta}
    if keys.partial_rotary_factor is not None:
        parameters["partial_rotary_factor"] = keys.partial_rotary_factor
    parameters |= given
    if keys.original_max_position_embeddings is not None:  # this one outranks the mapping's
        parameters["original_max_position_embeddings"] = keys.original_max_position_embeddings
    return parameters


def corrected(parameters: Config, theta: float | None, scaling: Config | None) -> Config:
    """Rope parameters with the user's `model.rope_theta` and `model.rope_scaling`."""
    if scaling is not None:
        kept = ["rope_theta", "partial_rotary_factor"]
        if "llama_4_scaling_beta" in parameters:  # no part of rope, though it is listed there
            kept += ["llama_4_scaling_beta", "original_max_position_embeddings"]
        parameters = {key: parameters[key] for key in kept if key in parameters} | scaling
    return parameters if theta is None else parameters | {"rope_theta": theta}


def rope_type(parameters: Config) -> Any:
    return parameters.get("rope_type", parameters.get("type")) or "default"


def read_rope(
    parameters: Config,
    head_dim: int,
    context: int,
    partial: bool = False,
    scales_queries: bool = False,
) -> Rope:
    """The flags say whether the family can rotate part of a head, and has Llama 4's scaling."""
    kind = rope_type(parameters)
    if not isinstance(kind, str) or kind not in TYPE_KEYS:
        advice = suggestion(str(kind), TYPE_KEYS)
        raise ShardwrightError(f"The rope_type {kind!r} is not supported. {advice}")
    trained = parameters.get("original_max_position_embeddings")
    if not trained or kind not in ("llama3", "yarn", "longrope"):
        trained = context
    keys = read_config(parameters | {"original_max_position_embeddings": trained}, _Parameters)
    if keys.factor is None and kind in ("linear", "dynamic", "llama3"):
        raise ShardwrightError(f"Rope scaling of type '{kind}' needs a `factor`.")
    if keys.factor is not None and not parameters.keys() & {"rope_type", "type"}:
        raise ShardwrightError("rope_scaling has a `factor` but no `rope_type`, such as linear.")
    share = 1 if kind == "proportional" else keys.partial_rotary_factor
    if share != 1 and not partial:
        raise unsupported("partial_rotary_factor", keys.partial_rotary_factor)

    keys = replace(keys, factor=keys.factor or context / trained, truncate=bool(keys.truncate))
    keys = replace(keys, attention_factor=keys.attention_factor or _attention_factor(kind, keys))
    rope = read_config(
        {
            "dim": int(head_dim * share),
            "rope_type": kind,
            "rope_theta": keys.rope_theta,
            "original_max_position_embeddings": trained,
            **{key: getattr(keys, key) for key in TYPE_KEYS[kind]},
        },
        Rope,
    )
    if rope.dim % 2:
        raise ShardwrightError(
            f"Rope turns pairs of features, but head_dim (or hidden_size / num_attention_heads) "
            f"and partial_rotary_factor give {rope.dim}."
        )
    if kind == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {rope.dim // 2}:
        raise ShardwrightError(f"longrope needs {rope.dim // 2} short and as many long factors.")
    if scales_queries:
        scaling = read_config(parameters, _QueryScalingKeys)
        period = scaling.original_max_position_embeddings
        return replace(rope, query_scaling=QueryScaling(scaling.llama_4_scaling_beta, period))
    return rope


def _attention_factor(kind: str, keys: _Parameters) -> float:
    """The factor on cos and sin, where the config leaves it to the papers' formulas."""
    growth = math.log(max(keys.factor or 1.0, 1.0))
    if kind == "longrope":
        return math.sqrt(1 + growth / math.log(keys.original_max_position_embeddings))
    if keys.mscale and keys.mscale_all_dim:
        return (1 + 0.1 * keys.mscale * growth) / (1 + 0.1 * keys.mscale_all_dim * growth)
    return 1 + 0.1 * growth


def lost_theta(config: Config, rope: Rope) -> str | None:
    """A note for a config whose `rope_scaling` hides the theta in its `rope_parameters`."""
    keys = read_config(config, RopeKeys)
    theta = (keys.rope_parameters or {}).get("rope_theta")
    if not keys.rope_scaling or theta in (None, rope.rope_theta):
        return None
    return (
        f"As in transformers, rope_scaling replaces all of rope_parameters, so rope_theta is "
        f"{rope.rope_theta:g}. To keep the value in rope_parameters, set model.rope_theta={theta}."
    )
