"""Llama 1 to 3 and Code Llama, whose config keys and tensor names several families build on."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shardwright.models.attention import Attention
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, activation, read_config
from shardwright.models.families.rope_config import TYPE_KEYS, read_rope, rope_parameters
from shardwright.models.layer import FeedForward, LayerSpec
from shardwright.models.mlp import Mlp
from shardwright.models.norms import NormSpec
from shardwright.models.origins import Origins
from shardwright.models.rope import Rope
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec

NAMES = {
    "tokens": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "q": "layers.{}.self_attn.q_proj",
    "k": "layers.{}.self_attn.k_proj",
    "v": "layers.{}.self_attn.v_proj",
    "q_norm": "layers.{}.self_attn.q_norm",
    "k_norm": "layers.{}.self_attn.k_norm",
    "out": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
    "logits": "lm_head",
}


@dataclass(frozen=True)
class CommonKeys:
    """What Llama's relatives all read. Each overrides the defaults that differ in its class."""

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def norm(self) -> NormSpec:
        return NormSpec("rms", self.rms_norm_eps)

    def rope(self, config: Config) -> Rope:
        return read_rope(rope_parameters(config), self.head_size, self.max_position_embeddings)

    def attention(self, **features: Any) -> Attention:
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_size,
            **features,
        )

    def mlp(self, bias: bool = False) -> Mlp:
        function = activation("hidden_act", self.hidden_act)
        return Mlp(width=self.intermediate_size, activation=function, gated=True, bias=bias)

    def feed_forward(self, layer: int) -> FeedForward:
        return self.mlp()

    def model(
        self,
        config: Config,
        rope: Rope | None,
        windows: Sequence[int] = (),
        **attention: Any,
    ) -> ModelSpec:
        """A model whose layers differ at most in their `windows` and their feed-forward parts."""
        layers = tuple(
            LayerSpec(
                mixer=self.attention(rope=rope, window=window, **attention),
                feed_forward=self.feed_forward(layer),
                norm=self.norm,
            )
            for layer, window in enumerate(windows or [0] * self.num_hidden_layers)
        )
        return ModelSpec(
            family=config["model_type"],
            hidden=self.hidden_size,
            vocab=self.vocab_size,
            context=self.max_position_embeddings,
            rope=rope,
            layers=layers,
            final_norm=self.norm,
            tied=self.tie_word_embeddings,
        )


@dataclass(frozen=True)
class Keys(CommonKeys):
    attention_bias: bool = False
    mlp_bias: bool = False

    def feed_forward(self, layer: int) -> FeedForward:
        return self.mlp(self.mlp_bias)


class Llama(Family):
    title = "Llama"
    model_types = ("llama",)
    keys = Keys

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, Keys)
        bias = keys.attention_bias
        rope = keys.rope(config)
        return keys.model(config, rope, qkv_bias=bias, out_bias=bias)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return NAMES


def config_of(spec: ModelSpec) -> Config:
    """The config of the Llama with a model's shapes and rope."""
    attention, mlp = spec.layers[0].attention, spec.layers[0].mlp
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": spec.hidden,
        "intermediate_size": mlp.width,
        "hidden_act": {"gelu_tanh": "gelu_pytorch_tanh"}.get(mlp.activation, mlp.activation),
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "vocab_size": spec.vocab,
        "rms_norm_eps": spec.final_norm.eps,
        "max_position_embeddings": spec.context,
    }
    if spec.rope:
        config["rope_parameters"] = _rope_parameters(spec.rope)
    return config


def token_ids(config: Config) -> Config:
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {key: config[key] for key in keys if key in config}


def _rope_parameters(rope: Rope) -> Config:
    names = ["rope_type", "rope_theta", *TYPE_KEYS[rope.rope_type]]
    if rope.rope_type in ("llama3", "yarn", "longrope"):
        names.append("original_max_position_embeddings")
    fields = asdict(rope)
    return {name: fields[name] for name in names}
