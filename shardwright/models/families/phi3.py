"""Phi-3: Llama with fused q, k, v and fused gate, up."""

from shardwright.models.families import llama
from shardwright.models.families.family import Config, Family, Origin, fused, qkv_widths
from shardwright.models.spec import ModelSpec

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}


def _spec(config: Config) -> ModelSpec:
    scaling = config.get("rope_scaling")
    if isinstance(scaling, dict) and "long_factor" in scaling:  # early configs call it su or yarn
        config = config | {"rope_scaling": scaling | {"rope_type": "longrope"}}
    return llama.windowed_spec(_DEFAULTS | config)


def _origins(spec: ModelSpec, config: Config) -> dict[str, Origin | str]:
    return {
        **llama.NAMES,
        **fused("layers.{}.self_attn.qkv_proj", qkv_widths(spec)),
        **fused("layers.{}.mlp.gate_up_proj", {"gate": spec.mlp_width, "up": spec.mlp_width}),
    }


PHI3 = Family("Phi-3", ("phi3",), _spec, _origins)
