"""The mixtures of experts of Qwen 1.5, 2 and 3."""

from dataclasses import dataclass

from shardwright.models.experts import ExpertCount
from shardwright.models.families import llama, moe
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config, sliding_windows, with_aliases
from shardwright.models.layer import FeedForward, LayerSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class SparseKeys(llama.CommonKeys):
    """Softmax routing, in every `decoder_sparse_step`-th layer that is not listed as dense."""

    vocab_size: Size = 151936
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Size = 32768
    moe_intermediate_size: Size = 768
    num_experts: ExpertCount = 128
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    @property
    def shared_width(self) -> int:
        """Of the shared expert, which has a gate. 0 for none."""
        return 0

    def feed_forward(self, layer: int) -> FeedForward:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return self.mlp()
        return moe.softmax_experts(
            self,
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            renormalize=self.norm_topk_prob,
            gated_shared_width=self.shared_width,
        )


@dataclass(frozen=True)
class _Qwen3Keys(SparseKeys):
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096


@dataclass(frozen=True)
class _Qwen2Keys(SparseKeys):
    intermediate_size: Size = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    num_experts: ExpertCount = 60
    num_experts_per_tok: Count = 4
    qkv_bias: bool = True
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    """Unlike in the dense Qwen 2, the even layers below this one are those that slide."""
    layer_types: list[str] | None = None

    @property
    def shared_width(self) -> int:
        return self.shared_expert_intermediate_size

    @property
    def windows(self) -> list[int]:
        window = self.sliding_window if self.use_sliding_window else None
        sliding = range(0, self.max_window_layers if self.use_sliding_window else 0, 2)
        kinds = self.layer_types or [
            "sliding_attention" if layer in sliding else "full_attention"
            for layer in range(self.num_hidden_layers)
        ]
        return sliding_windows(kinds, self.num_hidden_layers, window)


class Qwen2Moe(Family):
    title = "Qwen 2 MoE"
    model_types = ("qwen2_moe",)
    keys = _Qwen2Keys

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Qwen2Keys)
        return keys.model(config, keys.rope(config), keys.windows, qkv_bias=keys.qkv_bias)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return {**llama.NAMES, **moe.origins(layer)}


class Qwen3Moe(Family):
    title = "Qwen 3 MoE"
    model_types = ("qwen3_moe",)
    keys = _Qwen3Keys

    def text_config(self, config: Config) -> Config:
        return with_aliases(config, num_experts="num_local_experts")

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Qwen3Keys)
        window = keys.sliding_window if keys.use_sliding_window else None
        windows, bias = [window or 0] * keys.num_hidden_layers, keys.attention_bias
        return keys.model(
            config, keys.rope(config), windows, qk_norm=keys.norm, qkv_bias=bias, out_bias=bias
        )

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return {**llama.NAMES, **moe.origins(layer)}
