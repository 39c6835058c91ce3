"""What a family supplies: a reader for its config, and where its checkpoints keep each tensor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

import msgspec

from shardwright.kernels.operands import Activation
from shardwright.models.rope import Rope, RopeType
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError, suggestion

T = TypeVar("T")
Config = dict[str, Any]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class Rows:
    """Rows picked from a stored tensor of `total` rows, as a strided view of their numbers."""

    total: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    module: str
    """The checkpoint's name for the module, less any `model.` prefix. {} is the layer."""
    rows: Rows | None = None
    transposed: bool = False
    norm_head: bool = False
    """Each row is used divided by its length."""


@dataclass(frozen=True)
class Family:
    title: str
    model_types: tuple[str, ...]
    spec: Callable[[Config], ModelSpec]
    origins: Callable[[ModelSpec, Config], Mapping[str, Origin | str]]
    """For each canonical module, where it is stored."""
    transformers_config: Callable[[Config], Config] | None = dict
    """The config as transformers' class for the family takes it. None when it has no class."""


def read_config(config: Config, kind: type[T]) -> T:
    """The keys that `kind` declares, checked. A null counts as absent."""
    try:
        return msgspec.convert({k: v for k, v in config.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        raise ShardwrightError(f"The model's config is not valid: {error}.") from None


def renamed(config: Config, **older: str) -> Config:
    """The config with each older spelling of a key, `new="old"`, moved to the new one."""
    kept = {key: value for key, value in config.items() if key not in older.values()}
    return {new: config[old] for new, old in older.items() if old in config} | kept


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ShardwrightError(f"The activation '{name}' is not one of {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def fused(
    module: str, widths: Mapping[str, int], repeats: int = 1, **how: bool
) -> dict[str, Origin]:
    """Modules stored as one, whose rows are `repeats` runs of each one's `widths` rows in turn."""
    period, start, origins = sum(widths.values()), 0, {}
    for name, width in widths.items():
        rows = Rows(period * repeats, start, (repeats, width), (period, 1))
        origins[name] = Origin(module, rows, **how)
        start += width
    return origins


def qkv_widths(spec: ModelSpec, repeats: int = 1) -> dict[str, int]:
    kv = spec.kv_heads * spec.head_dim // repeats
    return {"q": spec.heads * spec.head_dim // repeats, "k": kv, "v": kv}


@dataclass(frozen=True)
class _RopeKeys:
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    original_max_position_embeddings: int | None = None


_Factor = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]


@dataclass(frozen=True)
class _RopeBounds:
    """Far from any real model's values, and short of those where the frequencies overflow."""

    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e18)]
    original_max_position_embeddings: Annotated[int, msgspec.Meta(ge=2, le=1 << 24)]
    factor: _Factor = 1.0
    beta_fast: _Factor = 1.0
    beta_slow: _Factor = 1.0
    short_factor: tuple[_Factor, ...] = ()
    long_factor: tuple[_Factor, ...] = ()


@dataclass(frozen=True)
class _YarnKeys:
    mscale: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0


def read_rope(config: Config, head_dim: int, context: int) -> Rope:
    keys = read_config(config, _RopeKeys)
    given = {key: value for key, value in (keys.rope_scaling or {}).items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    kind = "longrope" if kind == "su" else kind
    if kind not in get_args(RopeType):
        advice = suggestion(str(kind), get_args(RopeType))
        raise ShardwrightError(f"The rope type {kind!r} is not supported. {advice}")
    if "factor" not in given and kind in ("linear", "dynamic", "llama3"):
        raise ShardwrightError(f"Rope scaling of type '{kind}' needs a `factor`.")
    if "factor" in given and kind == "default":
        raise ShardwrightError("rope_scaling has a `factor` but no `rope_type`, such as linear.")
    trained = keys.original_max_position_embeddings or given.get("original_max_position_embeddings")
    fields = given | {
        "dim": int(head_dim * keys.partial_rotary_factor),
        "rope_type": kind,
        "rope_theta": keys.rope_theta,
        "original_max_position_embeddings": context if kind == "dynamic" else trained or context,
    }
    read_config(fields, _RopeBounds)
    rope = read_config(fields, Rope)
    if kind in ("yarn", "longrope"):
        fields.setdefault("factor", context / rope.original_max_position_embeddings)
        fields.setdefault("attention_factor", _attention_factor(read_config(fields, Rope), given))
    if kind == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {rope.dim // 2}:
        raise ShardwrightError(f"longrope needs {rope.dim // 2} short and as many long factors.")
    return read_config(fields, Rope)


def _attention_factor(rope: Rope, given: Config) -> float:
    growth = math.log(max(rope.factor, 1.0))
    if rope.rope_type == "longrope":
        return math.sqrt(1 + growth / math.log(rope.original_max_position_embeddings))
    yarn = read_config(given, _YarnKeys)
    if yarn.mscale and yarn.mscale_all_dim:
        return (1 + 0.1 * yarn.mscale * growth) / (1 + 0.1 * yarn.mscale_all_dim * growth)
    return 1 + 0.1 * growth
