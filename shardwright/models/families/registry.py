"""The supported families, and finding a config's."""

from shardwright.models.families import (
    baichuan,
    bloom,
    falcon,
    gemma,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    meta,
    mistral,
    mixtral,
    phi3,
    qwen,
    qwen1,
    qwen_moe,
)
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config
from shardwright.system.errors import ShardwrightError

FAMILIES: tuple[Family, ...] = (
    llama.Llama(),
    mistral.Mistral(),
    mixtral.Mixtral(),
    meta.MetaLlama(),
    qwen1.Qwen1(),
    qwen.Qwen2(),
    qwen.Qwen3(),
    qwen_moe.Qwen2Moe(),
    qwen_moe.Qwen3Moe(),
    gemma.Gemma2(),
    gemma.Gemma3(),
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

CONFIG, PARAMS = "config.json", "params.json"


def with_model_type(file_name: str, contents: Config) -> Config:
    """The contents of a config file, in which `family_of` can find the family."""
    return meta.from_params(contents) if file_name == PARAMS else contents


def family_of(config: Config) -> Family:
    for family in FAMILIES:
        if config.get("model_type") in family.model_types:
            return family
    name = config.get("model_type") or config.get("architectures") or "a config with no model_type"
    supported = ", ".join(family.title for family in FAMILIES)
    raise ShardwrightError(f"The architecture {name!r} is not supported. These are: {supported}.")
