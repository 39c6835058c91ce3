"""GPT-2 and Cerebras-GPT, whose matrices are stored transposed."""

from dataclasses import dataclass

from shardwright.models.attention import Attention
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, activation, read_config, with_aliases
from shardwright.models.layer import LayerSpec
from shardwright.models.mlp import Mlp
from shardwright.models.norms import NormSpec
from shardwright.models.origins import Origin, Origins, fused, qkv_widths
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Keys:
    vocab_size: Size = 50257
    n_embd: Size = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_positions: Size = 1024
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


class Gpt2(Family):
    title = "GPT-2"
    model_types = ("gpt2",)
    keys = _Keys
    exported_prefix = "transformer."
    exports_quantized = False  # its layers are Conv1D

    def text_config(self, config: Config) -> Config:
        return with_aliases(
            config,
            n_embd="hidden_size",
            n_positions="max_position_embeddings",
            n_head="num_attention_heads",
            n_layer="num_hidden_layers",
        )

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        norm = NormSpec("layer", keys.layer_norm_epsilon)
        mlp = Mlp(
            width=keys.n_inner or 4 * keys.n_embd,
            activation=activation("activation_function", keys.activation_function),
            gated=False,
            bias=True,
        )
        return ModelSpec(
            family="gpt2",
            hidden=keys.n_embd,
            vocab=keys.vocab_size,
            context=keys.n_positions,
            learned_positions=True,
            layers=tuple(
                LayerSpec(mixer=_attention(keys, layer), feed_forward=mlp, norm=norm)
                for layer in range(keys.n_layer)
            ),
            final_norm=norm,
            tied=keys.tie_word_embeddings,
        )

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return {
            "tokens": "wte",
            "positions": "wpe",
            "attention_norm": "h.{}.ln_1",
            **fused("h.{}.attn.c_attn", qkv_widths(layer.attention), transposed=True),
            "out": Origin("h.{}.attn.c_proj", transposed=True),
            "mlp_norm": "h.{}.ln_2",
            "up": Origin("h.{}.mlp.c_fc", transposed=True),
            "down": Origin("h.{}.mlp.c_proj", transposed=True),
            "final_norm": "ln_f",
            "logits": "lm_head",
        }


def _attention(keys: _Keys, layer: int) -> Attention:
    head_dim = keys.n_embd // keys.n_head
    scale = head_dim**-0.5 if keys.scale_attn_weights and head_dim else 1.0
    if keys.scale_attn_by_inverse_layer_idx:
        scale /= layer + 1
    return Attention(
        heads=keys.n_head,
        kv_heads=keys.n_head,
        head_dim=head_dim,
        scale=scale,
        qkv_bias=True,
        out_bias=True,
    )
