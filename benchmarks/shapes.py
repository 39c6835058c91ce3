"""The shapes of some published models, as their config.json would give them."""


def _llama(hidden, width, layers, heads, kv_heads, vocab, context, **rest):
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "dtype": "bfloat16",
        **rest,
    }


def _llama3_rope(factor):
    scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"rope_type": "llama3", "original_max_position_embeddings": 8192}
    return {"rope_theta": 500000.0, "rope_scaling": scaling}


_QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "rope_theta": 1e6}

SHAPES = {
    "llama-2-7b": _llama(4096, 11008, 32, 32, 32, 32000, 4096),
    "llama-2-70b": _llama(8192, 28672, 80, 64, 8, 32000, 4096, dtype="float16"),
    "codellama-34b": _llama(8192, 22016, 48, 64, 8, 32000, 16384, rope_theta=1e6),
    "llama-3.1-8b": _llama(4096, 14336, 32, 32, 8, 128256, 131072, **_llama3_rope(8.0)),
    "llama-3.2-1b": _llama(
        2048, 8192, 16, 32, 8, 128256, 131072, **_llama3_rope(32.0), tie_word_embeddings=True
    ),
    "qwen2.5-7b": _llama(3584, 18944, 28, 28, 4, 152064, 131072, **_QWEN2),
}
