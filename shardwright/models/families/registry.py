"""The supported families, and finding a config's."""

from shardwright.models.families import (
    baichuan,
    bloom,
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    meta,
    mistral,
    mistral3,
    mixtral,
    phi3,
    qwen,
    qwen1,
    qwen3_5,
    qwen3_next,
    qwen_moe,
)
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config
from shardwright.system.errors import ShardwrightError

FAMILIES: tuple[Family, ...] = (
    llama.Llama(),
    mistral.Mistral(),
    mistral3.Mistral3(),
    mistral3.Ministral3(),
    mixtral.Mixtral(),
    meta.MetaLlama(),
    qwen1.Qwen1(),
    qwen.Qwen2(),
    qwen.Qwen3(),
    qwen_moe.Qwen2Moe(),
    qwen_moe.Qwen3Moe(),
    qwen3_next.Qwen3Next(),
    qwen3_5.Qwen35(),
    qwen3_5.Qwen35Moe(),
    deepseek.DeepseekV3(),
    gemma.Gemma2(),
    gemma.Gemma3(),
    gemma4.Gemma4(),
    granite.Granite(),
    granite.GraniteMoe(),
    glm.Glm4Moe(),
    gpt_oss.GptOss(),
    phi3.Phi3(),
    baichuan.Baichuan(),
    gpt2.Gpt2(),
    falcon.Falcon(),
    bloom.Bloom(),
)

_MAMBA = "Mamba layers"
_LACKING = {
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), "an indexer that picks the keys to attend to"),
    **dict.fromkeys(("nemotron_h", "granitemoehybrid", "jamba", "bamba", "falcon_h1"), _MAMBA),
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba", "zamba2"), _MAMBA),
    **dict.fromkeys(("gemma3n", "gemma3n_text"), "per-layer embeddings and shared KV caches"),
    **dict.fromkeys(("llama4", "llama4_text"), "routing weights on the experts' inputs"),
    "kimi_linear": "Kimi delta attention",
    "minimax_m2": "one q and k norm across all heads",
}
"""What the relatives of supported families need beyond them, by model type."""

CONFIG, PARAMS = "config.json", "params.json"


def with_model_type(file_name: str, contents: Config) -> Config:
    """The contents of a config file, in which `family_of` can find the family."""
    return meta.from_params(contents) if file_name == PARAMS else contents


def family_of(config: Config) -> Family:
    for family in FAMILIES:
        if config.get("model_type") in family.model_types:
            return family
    name = config.get("model_type") or config.get("architectures") or "a config with no model_type"
    if isinstance(name, str) and name in _LACKING:
        raise ShardwrightError(
            f"The architecture {name!r} is not supported: it has {_LACKING[name]}, which "
            "Shardwright does not implement."
        )
    supported = ", ".join(family.title for family in FAMILIES)
    raise ShardwrightError(f"The architecture {name!r} is not supported. These are: {supported}.")
