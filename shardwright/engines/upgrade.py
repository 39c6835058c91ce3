"""Reading the manifest of an engine that an earlier release wrote."""

from typing import Any

import msgspec

from shardwright.formats.weights import WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.sizes import Count
from shardwright.models.spec import ModelSpec

Json = dict[str, Any]

FORMAT = 2

# The weights' element and the activations' that format 1 implied by each method.
_ELEMENTS: dict[str, Any] = {"gptq": "int4", "awq": "int4", "smoothquant": "int8"}
_ACTIVATIONS: dict[str, Any] = {"fp8": "fp8", "smoothquant": "int8"}


def upgrade(manifest: Json) -> Json:
    """The values of an `engine.json` in today's format. The ranks' files need no change."""
    if manifest.get("format") != 1:
        return manifest
    old = manifest["spec"]
    spec = msgspec.convert(_spec(old), ModelSpec)
    return manifest | {
        "format": FORMAT,
        "spec": msgspec.to_builtins(spec),
        "scheme": msgspec.to_builtins(_scheme(manifest["scheme"], spec)),
        # Format 1 kept the source's own tokenizer files, which are converted at load.
        "tokenizer": {"unconverted": old["family"], "end_ids": manifest["tokenizer"]["end_ids"]},
    }


def _spec(old: Json) -> Json:
    """Format 1 described one layer, and listed only the windows and score scales by layer."""
    if old["rope"] and old["rope"].get("rope_type") == "qwen_ntk":  # as format 1 spelled it
        old = old | {"rope": old["rope"] | {"rope_type": "stepped_ntk"}}
    norm = {"kind": old["norm"], "eps": old["norm_eps"]}
    depth = range(msgspec.convert(old["layers"], Count))
    attention = {
        **_pick(old, "heads", "kv_heads", "head_dim", "rope", "qkv_bias", "out_bias"),
        "alibi": old["alibi"] and ("plain" if old["alibi"] == "plain" else "scaled_bfloat16"),
        "qk_norm": norm if old["qk_norm"] else None,
    }
    mlp = {"width": old["mlp_width"], "bias": old["mlp_bias"], **_pick(old, "activation", "gated")}
    windows = old["windows"] or [0 for _ in depth]
    scales = old["score_scales"] or [None for _ in depth]
    layers = [
        {
            "mixer": attention
            | {"type": "attention", "window": windows[layer], "scale": scales[layer]},
            "feed_forward": mlp | {"type": "mlp"},
            "norm": norm,
            **_pick(old, "parallel_residual", "shared_norm", "normed_residual"),
        }
        for layer in depth
    ]
    return {
        **_pick(old, "family", "dtype", "hidden", "vocab", "context", "rope", "tied"),
        "learned_positions": old["learned_positions"],
        "embedding_norm": norm if old["embedding_norm"] else None,
        "layers": layers,
        "final_norm": norm,
    }


def _scheme(old: Json, spec: ModelSpec) -> Scheme:
    """Format 1 had one format for all matrices, and a list of those left in float."""
    method: str = old["method"]
    if method == "none":
        return Scheme()
    format = WeightFormat(
        _ELEMENTS.get(method, method),
        group_size=old["group_size"],
        scale_dtype=spec.dtype,
        zero_point=old["zero_points"],
        activations=_ACTIVATIONS.get(method),
    )
    matrices = [t for t in spec.tensors() if t.is_layer_matrix and t.name not in old["floats"]]
    if old["head"]:
        matrices += [tensor for tensor in spec.tensors() if tensor.role == "head"]
    return Scheme(method, {tensor.stored_name: format for tensor in matrices})


def _pick(values: Json, *keys: str) -> Json:
    return {key: values[key] for key in keys}
