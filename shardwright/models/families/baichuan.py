"""Baichuan 1 and 2: Llama with fused q, k, v. The config does not say which variant it is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardwright.models.families import llama
from shardwright.models.families.family import Family, Inference, Shapes
from shardwright.models.families.keys import Config, read_config
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origin, Origins, fused, qkv_widths
from shardwright.models.sizes import Size
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError

_WIDTH_OF_7B, _WIDTH_OF_13B = 4096, 5120
_VOCAB_OF_1, _VOCAB_OF_2 = 64000, 125696
_CLASS_OF_FIRST_7B = ["BaiChuanForCausalLM"]


@dataclass(frozen=True)
class _Keys(llama.CommonKeys):
    model_max_length: Size = 4096
    # These two are ours. The publisher settles them in each model's code.
    position_embedding: Literal["rope", "alibi"] = "rope"
    norm_head: bool = False


class Baichuan(Family):
    title = "Baichuan"
    model_types = ("baichuan",)
    keys = _Keys

    def infer(self, config: Config, shapes: Shapes) -> Iterator[Inference]:
        if "position_embedding" not in config:
            yield Inference("position_embedding", *_position_embedding(config))
        if "norm_head" not in config:
            yield Inference("norm_head", *_norm_head(config))

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        if config.get("max_position_embeddings") is None:
            keys = replace(keys, max_position_embeddings=keys.model_max_length)
        if keys.position_embedding == "alibi":
            return keys.model(config, rope=None, alibi="plain")
        return keys.model(config, keys.rope(config))

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return {
            **llama.NAMES,
            **fused("layers.{}.self_attn.W_pack", qkv_widths(layer.attention)),
            "logits": Origin("lm_head", norm_head=config["norm_head"]),
        }

    def exported(self, config: Config, spec: ModelSpec) -> tuple[Family, Config]:
        if spec.rope is None:
            raise ShardwrightError(
                "A Baichuan with ALiBi cannot be exported: no class of transformers computes it, "
                "and an export holds no code. Build an engine."
            )
        return llama.Llama(), llama.config_of(spec) | llama.token_ids(config)


def _position_embedding(config: Config) -> tuple[str, str]:
    width = read_config(config, _Keys).hidden_size
    if config.get("architectures") == _CLASS_OF_FIRST_7B:
        return "rope", "it has the class of Baichuan-7B"
    if width == _WIDTH_OF_7B:
        return "rope", "it has the width of the 7B models"
    if width == _WIDTH_OF_13B:
        return "alibi", "it has the width of the 13B models"
    if "max_position_embeddings" not in config:
        return "alibi", "like the 13B models, it has no max_position_embeddings"
    raise ShardwrightError(
        f"A Baichuan of width {width} may use rope, as the 7B models do, or ALiBi, as the 13B "
        "models do. Set model.overrides.position_embedding to rope or alibi."
    )


def _norm_head(config: Config) -> tuple[bool, str]:
    vocab = read_config(config, _Keys).vocab_size
    if config.get("architectures") == _CLASS_OF_FIRST_7B:
        return False, "it has the class of Baichuan-7B"
    if vocab == _VOCAB_OF_2:
        return True, "it has the vocabulary of Baichuan 2"
    if "z_loss_weight" in config:
        return True, "only Baichuan 2 has a z_loss_weight"
    if vocab <= _VOCAB_OF_1:
        return False, "its vocabulary is no larger than that of Baichuan 1"
    raise ShardwrightError(
        f"A vocabulary of {vocab} does not tell Baichuan 1 from Baichuan 2, which normalizes the "
        "rows of its head. Set model.overrides.norm_head=true for Baichuan 2, or false for 1."
    )
