"""OpenAI's gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import dataclass

from shardwright.kernels.operands import ClampedSwiglu, Routing
from shardwright.models.experts import ExpertCount, Experts
from shardwright.models.families import llama, moe
from shardwright.models.families.family import Family, with_default_theta
from shardwright.models.families.keys import Config, read_config, sliding_windows, with_aliases
from shardwright.models.layer import FeedForward, LayerSpec
from shardwright.models.origins import Origin, Origins, Rows
from shardwright.models.sizes import Count, Positive, Size
from shardwright.models.spec import ModelSpec

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


@dataclass(frozen=True)
class _Keys(llama.CommonKeys):
    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: list[str] | None = None
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def feed_forward(self, layer: int) -> FeedForward:
        """The config's `hidden_act` is not read by the model."""
        return Experts(
            count=self.num_local_experts,
            width=self.intermediate_size,
            activation="silu",
            routing=Routing(top_k=self.num_experts_per_tok),
            bias=True,
            clamp=ClampedSwiglu(self.swiglu_limit, self.swiglu_alpha),
        )


class GptOss(Family):
    title = "gpt-oss"
    model_types = ("gpt_oss",)
    keys = _Keys
    loads_separate_experts = False

    def text_config(self, config: Config) -> Config:
        config = with_aliases(config, num_local_experts="num_experts")
        if config.get("rope_parameters") is None and not config.get("rope_scaling"):
            config = config | {"rope_scaling": dict(_DEFAULT_ROPE)}
        return with_default_theta(config, 150000.0)

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        depth, bias = keys.num_hidden_layers, keys.attention_bias
        kinds = keys.layer_types or [
            "full_attention" if layer % 2 else "sliding_attention" for layer in range(depth)
        ]
        windows = sliding_windows(kinds, depth, keys.sliding_window)
        return keys.model(
            config, keys.rope(config), windows, sinks=True, qkv_bias=bias, out_bias=bias
        )

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        assert layer.experts
        parent, width = "layers.{}.mlp.experts", layer.experts.width

        def stacked(name: str, rows: Rows | None = None) -> Origin:
            return Origin(f"{parent}.{name}", rows, transposed=True, bare=True, stacked=True)

        # The outputs of gate and up alternate.
        gate, up = (Rows(2 * width, start, (width,), (2,)) for start in (0, 1))
        published = {
            "expert_gate": stacked("gate_up_proj", gate),
            "expert_up": stacked("gate_up_proj", up),
            "expert_down": stacked("down_proj"),
        }
        return {
            **llama.NAMES,
            "sinks": Origin("layers.{}.self_attn.sinks", bare=True),
            "router": "layers.{}.mlp.router",
            **moe.any_of(published, moe.one_by_one(parent), published),
        }
