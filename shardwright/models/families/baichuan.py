"""Baichuan 1 and 2: Llama with fused q, k, v. The config does not say which variant it is."""

from dataclasses import replace

from shardwright.models.families import llama
from shardwright.models.families.family import Config, Family, Origin, fused, qkv_widths
from shardwright.models.spec import ModelSpec

_WIDTH_OF_7B = 4096
_VOCABULARY_OF_2 = 125696


def _spec(config: Config) -> ModelSpec:
    context = {"max_position_embeddings": config.get("model_max_length", 4096)}
    spec = llama.llama_spec(context | config)
    first_7b = config.get("architectures") == ["BaiChuanForCausalLM"]
    rotary = first_7b or spec.hidden == _WIDTH_OF_7B
    return spec if rotary else replace(spec, rope=None, alibi="plain")


def _origins(spec: ModelSpec, config: Config) -> dict[str, Origin | str]:
    return {
        **llama.NAMES,
        **fused("layers.{}.self_attn.W_pack", qkv_widths(spec)),
        "logits": Origin("lm_head", norm_head=spec.vocab == _VOCABULARY_OF_2),
    }


BAICHUAN = Family("Baichuan", ("baichuan",), _spec, _origins, transformers_config=None)
