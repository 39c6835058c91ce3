"""Llama as Meta publishes it: `params.json`, and one file for each tensor-parallel rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from shardwright.models.families import llama
from shardwright.models.families.family import Family, Inference, Shapes
from shardwright.models.families.keys import Config, read_config
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origin, Origins, Rows
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec

MODEL_TYPE = "meta-llama"

_WIDTHS_OF_3_2 = (2048, 3072)
_VOCAB_OF_2 = 32000
_EMBEDDING = "tok_embeddings.weight"


@dataclass(frozen=True)
class _Keys:
    dim: Size
    n_layers: Count
    n_heads: Count
    n_kv_heads: Count | None = None
    vocab_size: int = -1
    multiple_of: Size = 256
    ffn_dim_multiplier: float = 1.0
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    use_scaled_rope: bool = False
    rope_scaling_factor: float | None = None
    max_seq_len: Size | None = None
    # These two are ours. They come from the tensors' shapes, when the files are at hand.
    ffn_dim: Size | None = None
    stored_kv_rows: Size | None = None


def from_params(params: Config) -> Config:
    """The contents of a `params.json`, which names no model type."""
    inner = params["model"] if isinstance(params.get("model"), dict) else params
    return {**inner, "model_type": MODEL_TYPE}


class MetaLlama(Family):
    title = "Llama in Meta's format"
    model_types = (MODEL_TYPE,)
    keys = _Keys

    def infer(self, config: Config, shapes: Shapes) -> Iterator[Inference]:
        keys = read_config(config, _Keys)
        measured = {
            "ffn_dim": "layers.0.feed_forward.w1.weight",
            "stored_kv_rows": "layers.0.attention.wk.weight",
            "vocab_size": _EMBEDDING,
        }
        for key, name in measured.items():
            if name in shapes:
                yield Inference(key, shapes[name][0], reason=None)
        if keys.vocab_size <= 0 and _EMBEDDING not in shapes:
            yield Inference("vocab_size", _VOCAB_OF_2, "Llama 2 has it, and no tensor was read")
        if keys.max_seq_len is None:
            yield Inference("max_seq_len", *_trained_length(keys))
        if keys.use_scaled_rope and not (keys.rope_scaling_factor or config.get("rope_scaling")):
            if keys.dim in _WIDTHS_OF_3_2:
                yield Inference("rope_scaling_factor", 32, "it has a width of Llama 3.2")
            else:
                yield Inference("rope_scaling_factor", 8, "it has no width of Llama 3.2")

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        width = int(keys.ffn_dim_multiplier * (8 * keys.dim // 3))
        width = keys.multiple_of * math.ceil(width / keys.multiple_of)
        scaling = config.get("rope_scaling")
        if keys.use_scaled_rope and not scaling:
            scaling = {
                "rope_type": "llama3",
                "factor": keys.rope_scaling_factor,
                "original_max_position_embeddings": 8192,
            }
        as_llama = {
            "model_type": MODEL_TYPE,
            "hidden_size": keys.dim,
            "intermediate_size": keys.ffn_dim or width,
            "num_hidden_layers": keys.n_layers,
            "num_attention_heads": keys.n_heads,
            "num_key_value_heads": keys.n_kv_heads,
            "vocab_size": keys.vocab_size,
            "max_position_embeddings": keys.max_seq_len,
            "rms_norm_eps": keys.norm_eps,
            "rope_theta": keys.rope_theta,
            "rope_scaling": scaling,
        }
        return llama.Llama().spec(as_llama)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        heads, kv_heads, size = (
            layer.attention.heads,
            layer.attention.kv_heads,
            layer.attention.head_dim,
        )
        # With more files than KV heads, each of those heads is stored several times.
        kv_rows = config.get("stored_kv_rows") or kv_heads * size
        kv_stride = kv_rows // kv_heads
        # Meta's rope pairs neighbouring features. Ours pairs each with the one half a head on.
        q = Rows(heads * size, 0, (heads, 2, size // 2), (size, 1, 2))
        k = Rows(kv_rows, 0, (kv_heads, 2, size // 2), (kv_stride, 1, 2))
        v = Rows(kv_rows, 0, (kv_heads, size), (kv_stride, 1))
        return {
            "tokens": "tok_embeddings",
            "attention_norm": "layers.{}.attention_norm",
            "q": Origin("layers.{}.attention.wq", q),
            "k": Origin("layers.{}.attention.wk", k),
            "v": Origin("layers.{}.attention.wv", v),
            "out": "layers.{}.attention.wo",
            "mlp_norm": "layers.{}.ffn_norm",
            "gate": "layers.{}.feed_forward.w1",
            "up": "layers.{}.feed_forward.w3",
            "down": "layers.{}.feed_forward.w2",
            "final_norm": "norm",
            "logits": "output",
        }

    def split_axis(self, config: Config, name: str, shape: tuple[int, ...]) -> int | None:
        if len(shape) != 2:
            return None
        # Llama 1 and 2 cut the embedding by columns, and Llama 3 by rows.
        narrow_embedding = name == _EMBEDDING and shape[1] != config.get("dim")
        return 1 if narrow_embedding or name.endswith(("wo.weight", "w2.weight")) else 0

    def exported(self, config: Config, spec: ModelSpec) -> tuple[Family, Config]:
        return llama.Llama(), llama.config_of(spec)


def _trained_length(keys: _Keys) -> tuple[int, str]:
    if keys.use_scaled_rope:
        return 131072, "use_scaled_rope came with Llama 3.1"
    if keys.rope_theta >= 1e6:
        return 16384, "it has the rope_theta of Code Llama"
    if keys.rope_theta > 10000:
        return 8192, "it has the rope_theta of Llama 3"
    if keys.norm_eps >= 1e-5:
        return 4096, "it has the rope_theta and norm_eps of Llama 2"
    return 2048, "it has the rope_theta and norm_eps of Llama 1"
