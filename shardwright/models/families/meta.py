"""Llama as Meta publishes it, with `params.json` for a config."""

import logging
import math
from dataclasses import dataclass

from shardwright.models.families import llama
from shardwright.models.families.family import Config, Family, Origin, Rows, read_config
from shardwright.models.spec import Count, ModelSpec, Size

log = logging.getLogger(__name__)

MODEL_TYPE = "meta-llama"

_WIDTHS_OF_3_2 = (2048, 3072)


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
    max_seq_len: Size | None = None
    # These come from the tensors' shapes, when the files are at hand.
    ffn_dim: Size | None = None
    stored_kv_rows: Size | None = None


def _spec(config: Config) -> ModelSpec:
    keys = read_config(config, _Keys)
    width = int(keys.ffn_dim_multiplier * (8 * keys.dim // 3))
    return llama.llama_spec(
        {
            "model_type": MODEL_TYPE,
            "hidden_size": keys.dim,
            "intermediate_size": keys.ffn_dim
            or keys.multiple_of * math.ceil(width / keys.multiple_of),
            "num_hidden_layers": keys.n_layers,
            "num_attention_heads": keys.n_heads,
            "num_key_value_heads": keys.n_kv_heads,
            "vocab_size": keys.vocab_size if keys.vocab_size > 0 else 32000,
            "max_position_embeddings": keys.max_seq_len or _context(keys),
            "rms_norm_eps": keys.norm_eps,
            "rope_theta": keys.rope_theta,
            "rope_scaling": config.get("rope_scaling") or _scaling(keys),
        }
    )


def _context(keys: _Keys) -> int:
    """The file does not give the trained length, but each release has a mark of its own."""
    if keys.use_scaled_rope:
        return 131072
    if keys.rope_theta >= 1e6:  # Code Llama
        return 16384
    if keys.rope_theta > 10000:  # Llama 3
        return 8192
    return 4096 if keys.norm_eps >= 1e-5 else 2048


def _scaling(keys: _Keys) -> Config | None:
    if not keys.use_scaled_rope:
        return None
    factor = 32.0 if keys.dim in _WIDTHS_OF_3_2 else 8.0
    log.info(
        "use_scaled_rope: factor %g, by the model's width. model.rope_scaling overrides it.", factor
    )
    return {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}


def _origins(spec: ModelSpec, config: Config) -> dict[str, Origin | str]:
    size, q_rows = spec.head_dim, spec.heads * spec.head_dim
    # With more files than KV heads, each of those heads is stored several times.
    kv_rows = read_config(config, _Keys).stored_kv_rows or spec.kv_heads * size
    kv_stride = kv_rows // spec.kv_heads
    # Meta rotates neighbouring features together; we pair each with the one half a head on.
    q = Rows(q_rows, 0, (spec.heads, 2, size // 2), (size, 1, 2))
    k = Rows(kv_rows, 0, (spec.kv_heads, 2, size // 2), (kv_stride, 1, 2))
    v = Rows(kv_rows, 0, (spec.kv_heads, size), (kv_stride, 1))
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


META = Family("Llama in Meta's format", (MODEL_TYPE,), _spec, _origins, transformers_config=None)
