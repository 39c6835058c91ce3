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


def _qwen3_moe(hidden, width, layers, heads, expert_width):
    return _llama(hidden, width, layers, heads, 4, 151936, 40960) | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 128,
        "rope_theta": 1e6,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": expert_width,
        "norm_topk_prob": True,
    }


def _gpt_oss(layers, experts):
    return _llama(2880, 2880, layers, 64, 8, 201088, 131072) | {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "head_dim": 64,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    }


_DEEPSEEK_V3 = _llama(7168, 18432, 61, 128, 128, 129280, 163840) | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}

SHAPES = {
    "llama-2-7b": _llama(4096, 11008, 32, 32, 32, 32000, 4096),
    "llama-2-70b": _llama(8192, 28672, 80, 64, 8, 32000, 4096, dtype="float16"),
    "codellama-34b": _llama(8192, 22016, 48, 64, 8, 32000, 16384, rope_theta=1e6),
    "llama-3.1-8b": _llama(4096, 14336, 32, 32, 8, 128256, 131072, **_llama3_rope(8.0)),
    "llama-3.2-1b": _llama(
        2048, 8192, 16, 32, 8, 128256, 131072, **_llama3_rope(32.0), tie_word_embeddings=True
    ),
    "qwen2.5-7b": _llama(3584, 18944, 28, 28, 4, 152064, 131072, **_QWEN2),
    "qwen3-30b-a3b": _qwen3_moe(2048, 6144, 48, 32, 768),
    "qwen3-235b-a22b": _qwen3_moe(4096, 12288, 94, 64, 1536),
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "deepseek-v3": _DEEPSEEK_V3,
}
