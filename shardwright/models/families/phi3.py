"""Phi-3: Llama with fused q, k, v, fused gate and up, and LongRoPE."""

from dataclasses import dataclass

from shardwright.models.families import llama
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config
from shardwright.models.families.rope_config import read_rope, rope_parameters, rope_type
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origins, fused, qkv_widths
from shardwright.models.sizes import Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Keys(llama.CommonKeys):
    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None


class Phi3(Family):
    title = "Phi-3"
    model_types = ("phi3",)
    keys = _Keys

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        parameters = rope_parameters(config)
        parameters["original_max_position_embeddings"] = keys.original_max_position_embeddings
        if rope_type(parameters) in ("su", "yarn"):  # its names in early configs
            parameters["rope_type"] = "longrope"
        rope = read_rope(parameters, keys.head_size, keys.max_position_embeddings, partial=True)
        return keys.model(config, rope, [keys.sliding_window or 0] * keys.num_hidden_layers)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        width = layer.mlp.width
        return {
            **llama.NAMES,
            **fused("layers.{}.self_attn.qkv_proj", qkv_widths(layer.attention)),
            **fused("layers.{}.mlp.gate_up_proj", {"gate": width, "up": width}),
        }
