"""Ministral 3 and Devstral 2, and the wrapper that Mistral Small 3 and they are published in."""

from dataclasses import dataclass
from typing import ClassVar

from shardwright.models.families import llama, mistral, rope_config
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config, unsupported, unwrapped
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class _Keys(llama.CommonKeys):
    vocab_size: Size = 131072
    intermediate_size: Size = 14336
    num_hidden_layers: Count = 34
    num_key_value_heads: Count | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None


@dataclass(frozen=True)
class _WrapperKeys:
    text_config: Config


class Ministral3(Family):
    """Mistral, with queries that grow with their position."""

    title = "Ministral 3"
    model_types = ("ministral3",)
    keys = _Keys

    def text_config(self, config: Config) -> Config:
        if config.get("rope_parameters") is None and not config.get("rope_scaling"):
            return config | {"rope_parameters": _DEFAULT_ROPE}
        return config

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        rope = rope_config.read_rope(
            rope_config.rope_parameters(config),
            keys.head_size,
            keys.max_position_embeddings,
            scales_queries=True,
        )
        return keys.model(config, rope, [keys.sliding_window or 0] * keys.num_hidden_layers)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return llama.NAMES


class Mistral3(Family):
    """Only a wrapper."""

    title = "Mistral 3"
    model_types = ("mistral3",)
    keys = _Keys
    skipped: ClassVar = {
        "vision_tower.": "the vision tower",
        "multi_modal_projector.": "the vision tower",
    }

    def text_config(self, config: Config) -> Config:
        text = read_config(config, _WrapperKeys).text_config
        kind = text.get("model_type", "mistral")
        family = _text_family(kind)
        tied = text.get("tie_word_embeddings", True)
        return family.text_config(unwrapped(config, kind, f"{kind.title()}ForCausalLM", tied))

    def spec(self, config: Config) -> ModelSpec:
        return _text_family(config["model_type"]).spec(config)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return llama.NAMES


def _text_family(model_type: str) -> Family:
    for family in (mistral.Mistral(), Ministral3()):
        if model_type in family.model_types:
            return family
    raise unsupported("text_config.model_type", model_type)
