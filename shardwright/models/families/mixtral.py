"""Mixtral: Mistral with experts in every layer."""

from dataclasses import dataclass

from shardwright.models.experts import ExpertCount
from shardwright.models.families import llama, moe
from shardwright.models.families.family import Family, with_default_theta
from shardwright.models.families.keys import Config, read_config, with_aliases
from shardwright.models.layer import FeedForward, LayerSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Keys(llama.CommonKeys):
    intermediate_size: Size = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2

    def feed_forward(self, layer: int) -> FeedForward:
        return moe.softmax_experts(
            self, self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        )


class Mixtral(Family):
    title = "Mixtral"
    model_types = ("mixtral",)
    keys = _Keys

    def text_config(self, config: Config) -> Config:
        return with_default_theta(with_aliases(config, num_local_experts="num_experts"), 1e6)

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        windows = [keys.sliding_window or 0] * keys.num_hidden_layers
        return keys.model(config, keys.rope(config), windows)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        assert layer.experts
        published, renamed = "layers.{}.block_sparse_moe", "layers.{}.mlp"
        layouts = moe.any_of(
            moe.one_by_one(f"{published}.experts", ("w1", "w3", "w2")),
            moe.one_by_one(f"{renamed}.experts"),
            moe.in_memory(f"{renamed}.experts", layer.experts.width),
        )
        return {**llama.NAMES, "router": (f"{published}.gate", f"{renamed}.gate"), **layouts}
