"""transformers' class for a source's config, without its parameters."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from shardwright.models.config import Corrections
from shardwright.validation import blocked_attention, publishers
from shardwright.validation.source_config import Config

_IGNORED_KEYS = (
    "architectures",
    "auto_map",
    "compression_config",
    "dtype",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "pad_token_id",
    "quantization_config",
    "return_dict",
    "tie_word_embeddings",
    "torch_dtype",
)
_OWN_ATTENTION = {
    "bloom": "eager",
    "falcon": "sdpa",  # in transformers 5.17, eager attention adds ALiBi twice
}
_LARGEST_BUFFER = 1 << 20
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def empty_model(config: Config, corrections: Corrections, vocab: int, device: torch.device) -> Any:
    """Its buffers are on `device`. `vocab` may cut off padding, or count an adapter's tokens."""
    given = publishers.llama_config(config) if publishers.lacks_class(config) else config
    kept = {
        key: value
        for key, value in copy.deepcopy(given).items()
        if key not in _IGNORED_KEYS and not key.startswith("_") and "implementation" not in key
    }
    kept |= {"pad_token_id": None, "tie_word_embeddings": False, "vocab_size": vocab}
    settings = transformers.AutoConfig.for_model(**kept)
    if corrections.rope_theta is not None or corrections.rope_scaling is not None:
        _correct_rope(settings, corrections)
    attention = _OWN_ATTENTION.get(settings.model_type, blocked_attention.IMPLEMENTATION)
    hook = register_module_parameter_registration_hook(_on_meta)  # type: ignore[arg-type]
    with hook, _StacksOnMeta():
        model = transformers.AutoModelForCausalLM.from_config(
            settings,
            trust_remote_code=False,
            attn_implementation=attention,
            experts_implementation="eager",
            dtype=torch.float32,
        )  # type: ignore[no-untyped-call]
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    publishers.adapt(model, config)
    return model.eval()


def _correct_rope(settings: Any, corrections: Corrections) -> None:
    """Where layers differ in their ropes, the user's settings are for the full layers'."""
    rope = settings.rope_parameters.get("full_attention", settings.rope_parameters)
    if (scaling := corrections.rope_scaling) is not None:
        kept = list(_NOT_SCALING)
        if "llama_4_scaling_beta" in rope:
            kept += ["llama_4_scaling_beta", "original_max_position_embeddings"]
        for key in rope.keys() - kept:
            del rope[key]
        rope.update({"rope_type": scaling.get("type") or "default"} | scaling)
        trained = "original_max_position_embeddings"
        if trained in scaling and hasattr(settings, trained):
            setattr(settings, trained, scaling[trained])
    if corrections.rope_theta is not None:
        rope["rope_theta"] = corrections.rope_theta
    settings.standardize_rope_params()


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    """The class allocates each weight on the host first, but never touches its pages."""
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


class _StacksOnMeta(TorchFunctionMode):
    """A layer's stacked experts can exceed the host's memory, and then cannot even be allocated."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.empty, torch.zeros):
            shapes_only = func(*args, **(kwargs or {}) | {"device": "meta"})
            if shapes_only.ndim == 3 and shapes_only.numel() > _LARGEST_BUFFER:
                return shapes_only
        return func(*args, **kwargs or {})
