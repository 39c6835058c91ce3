"""Reading a config's keys, so that each means what it means to transformers."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar, get_args

import msgspec

from shardwright.kernels.operands import Activation
from shardwright.system.errors import ShardwrightError

K = TypeVar("K")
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
# What a multimodal wrapper's own config settles for its text model.
_WRAPPER_KEYS = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "quantization_config")


@dataclass(frozen=True)
class _Wrapper:
    text_config: dict[str, Any] | None = None


def read_config(config: Config, kind: type[K]) -> K:
    """The keys that the dataclass `kind` declares, checked.

    A null is a value where the key's type allows None. Elsewhere it counts as absent.
    """
    given = {
        field.name: config[field.name]
        for field in fields(kind)  # type: ignore[arg-type]
        if field.name in config
        and (config[field.name] is not None or type(None) in get_args(field.type))
    }
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise ShardwrightError(f"The model's config is not valid: {error}.") from None


def with_aliases(config: Config, **aliases: str) -> Config:
    """The config with each `key="alias"` moved to its key. In transformers the alias wins."""
    kept = {key: value for key, value in config.items() if key not in aliases.values()}
    found = {key: config[alias] for key, alias in aliases.items() if config.get(alias) is not None}
    return kept | found


def unwrapped(config: Config, model_type: str, architecture: str, tied: bool) -> Config:
    """The config of a wrapper's text model. `tied` is the default of the wrapper's class."""
    return {
        **(read_config(config, _Wrapper).text_config or {}),
        **{key: config[key] for key in _WRAPPER_KEYS if config.get(key) is not None},
        "model_type": model_type,
        "architectures": [architecture],
        "tie_word_embeddings": config.get("tie_word_embeddings", tied) or False,
    }


def unsupported(key: str, value: object) -> ShardwrightError:
    return ShardwrightError(
        f"The model's config has {key}={value!r}, which changes the arithmetic in a way that "
        "Shardwright does not implement."
    )


def activation(key: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ShardwrightError(
            f"The model's config has {key}={name!r}. These activations are supported: "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def sliding_windows(layer_types: list[str], layers: int, window: int | None) -> list[int]:
    """Each layer's window, 0 for none, from a config's `layer_types` and `sliding_window`."""
    if len(layer_types) != layers:
        raise ShardwrightError(
            f"The config has {len(layer_types)} layer_types, and num_hidden_layers={layers}."
        )
    for kind in layer_types:
        if kind not in ("full_attention", "sliding_attention"):
            raise unsupported("layer_types", kind)
    if "sliding_attention" in layer_types and not window:
        raise ShardwrightError(
            "The model's config has sliding layer_types, but its sliding_window is null or off."
        )
    return [window if window and kind == "sliding_attention" else 0 for kind in layer_types]
