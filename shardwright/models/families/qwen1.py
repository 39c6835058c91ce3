"""Qwen 1, which is published with code of its own. transformers has no class for it."""

from dataclasses import dataclass, replace

from shardwright.models.families import llama, qwen
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config, unsupported
from shardwright.models.families.rope_config import read_rope
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origins, fused, qkv_widths
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class _Keys:
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    """It counts the gate too, so it is twice the MLP's width."""
    num_hidden_layers: Count
    num_attention_heads: Count
    kv_channels: Size = 128
    seq_length: Size = 8192
    max_position_embeddings: Size | None = None
    layer_norm_epsilon: float = 1e-6
    rotary_emb_base: float = 10000.0
    rotary_pct: float = 1.0
    rope_scaling: Config | None = None
    """Only `model.rope_scaling` sets it."""
    no_bias: bool = True
    scale_attn_weights: bool = True
    use_dynamic_ntk: bool = True
    use_logn_attn: bool = True
    tie_word_embeddings: bool = False


class Qwen1(Family):
    title = "Qwen 1"
    model_types = ("qwen",)
    keys = _Keys
    exported_prefix = "transformer."

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        if not keys.scale_attn_weights:
            raise unsupported("scale_attn_weights", False)
        common = llama.Keys(
            vocab_size=keys.vocab_size,
            hidden_size=keys.hidden_size,
            intermediate_size=keys.intermediate_size // 2,
            num_hidden_layers=keys.num_hidden_layers,
            num_attention_heads=keys.num_attention_heads,
            head_dim=keys.kv_channels,
            max_position_embeddings=keys.max_position_embeddings or keys.seq_length,
            rms_norm_eps=keys.layer_norm_epsilon,
            tie_word_embeddings=keys.tie_word_embeddings,
        )
        parameters = {"rope_theta": keys.rotary_emb_base, "partial_rotary_factor": keys.rotary_pct}
        parameters |= keys.rope_scaling or {}
        rope = read_rope(parameters, keys.kv_channels, keys.seq_length, partial=True)
        if keys.use_dynamic_ntk and not keys.rope_scaling:
            rope = replace(rope, rope_type="stepped_ntk")
        rope = replace(rope, logn=keys.use_logn_attn)
        bias = not keys.no_bias
        return replace(common, mlp_bias=bias).model(config, rope, qkv_bias=True, out_bias=bias)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return {
            "tokens": "wte",
            "attention_norm": "h.{}.ln_1",
            **fused("h.{}.attn.c_attn", qkv_widths(layer.attention)),
            "out": "h.{}.attn.c_proj",
            "mlp_norm": "h.{}.ln_2",
            "gate": "h.{}.mlp.w2",
            "up": "h.{}.mlp.w1",
            "down": "h.{}.mlp.c_proj",
            "final_norm": "ln_f",
            "logits": "lm_head",
        }

    def with_rope(self, config: Config, theta: float | None, scaling: Config | None) -> Config:
        changes = {"rotary_emb_base": theta, "rope_scaling": scaling}
        return config | {key: value for key, value in changes.items() if value is not None}

    def exported(self, config: Config, spec: ModelSpec) -> tuple[Family, Config]:
        """Up to its trained length, Qwen 1 computes what Qwen 2 does."""
        attention, rope = spec.layers[0].attention, spec.rope
        assert rope
        if attention.out_bias or rope.dim != attention.head_dim:
            raise ShardwrightError(
                "A Qwen 1 with no_bias=false or a rotary_pct below 1 cannot be exported: no class "
                "of transformers computes it, and an export holds no code. Build an engine."
            )
        length = rope.original_max_position_embeddings
        if rope.rope_type == "stepped_ntk":  # which is plain rope up to that length
            rope = replace(rope, rope_type="default")
        as_llama = llama.config_of(replace(spec, context=length, rope=rope))
        names = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
        return qwen.Qwen2(), as_llama | names | llama.token_ids(config)
