"""Qwen3.5, 3.6 and 3.8, dense and with experts: Qwen3-Next's layers, in a multimodal wrapper."""

from dataclasses import dataclass
from typing import ClassVar

from shardwright.models.delta_net import GatedDeltaNet
from shardwright.models.experts import ExpertCount
from shardwright.models.families import moe, qwen3_next
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config, unwrapped
from shardwright.models.families.qwen3_next import LINEAR_ATTENTION
from shardwright.models.layer import FeedForward, LayerSpec
from shardwright.models.origins import Origins, fused
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Keys(qwen3_next.HybridKeys):
    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_key_value_heads: Count | None = 4


@dataclass(frozen=True)
class _MoeKeys(qwen3_next.HybridKeys):
    vocab_size: Size = 248320
    hidden_size: Size = 2048
    num_hidden_layers: Count = 40
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8

    def feed_forward(self, layer: int) -> FeedForward:
        return moe.softmax_experts(
            self,
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            gated_shared_width=self.shared_expert_intermediate_size,
        )


class Qwen35(Family):
    title = "Qwen 3.5 to 3.8"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    keys: ClassVar[type[qwen3_next.HybridKeys]] = _Keys
    skipped: ClassVar = {"visual.": "the vision tower", "mtp.": "the multi-token head"}
    architecture: ClassVar = "Qwen3_5ForCausalLM"

    def text_config(self, config: Config) -> Config:
        """For text, every section of the multimodal rope has the same position."""
        wrapper, text = self.model_types
        if config["model_type"] == wrapper:
            config = unwrapped(config, text, self.architecture, tied=False)
        return qwen3_next.with_partial_rope(config)

    def spec(self, config: Config) -> ModelSpec:
        return read_config(config, self.keys).hybrid_model(config)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        names = {**qwen3_next.hybrid_origins(layer), **moe.origins(layer, fused_first=True)}
        if not isinstance(net := layer.mixer, GatedDeltaNet):
            return names
        return {
            **names,
            **fused(f"{LINEAR_ATTENTION}.in_proj_qkv", qwen3_next.convolved_widths(net)),
            **{name: f"{LINEAR_ATTENTION}.in_proj_{name}" for name in ("z", "b", "a")},
        }


class Qwen35Moe(Qwen35):
    title = "Qwen 3.5 to 3.8 MoE"
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    keys = _MoeKeys
    architecture = "Qwen3_5MoeForCausalLM"
