"""The supported families. To add one, write its file and list it here."""

from shardwright.models.families import baichuan, bloom, falcon, gpt2, llama, meta, phi3, qwen
from shardwright.models.families.family import Config, Family
from shardwright.system.errors import ShardwrightError

FAMILIES = (
    llama.LLAMA,
    llama.MISTRAL,
    meta.META,
    qwen.QWEN1,
    qwen.QWEN2,
    qwen.QWEN3,
    phi3.PHI3,
    baichuan.BAICHUAN,
    gpt2.GPT2,
    falcon.FALCON,
    bloom.BLOOM,
)


def family_of(config: Config) -> Family:
    for family in FAMILIES:
        if config.get("model_type") in family.model_types:
            return family
    name = config.get("model_type") or config.get("architectures") or "a config with no model_type"
    supported = ", ".join(family.title for family in FAMILIES)
    raise ShardwrightError(f"The architecture {name!r} is not supported. These are: {supported}.")
