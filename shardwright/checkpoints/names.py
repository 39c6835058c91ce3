"""A stored tensor's name, without what differs between ways of saving the same model."""

import re

# Prefixes of transformers' classes and multimodal wrappers, then those of DDP and PEFT.
_PREFIXES = re.compile(r"^((model|transformer|language_model|module|base_model)\.)+")
# torch.compile, FSDP and activation checkpointing wrap modules at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Saving one multimodal class, transformers gives the text layers the vision layers' name.
_BLOCKS = re.compile(r"^blocks\.")
_BUFFERS = re.compile(r"(inv_freq|rope\.freqs|\.attn\.(masked_)?bias|_cached|future_mask)$")
_ADAPTERS = re.compile(r"\.(lora_\w+|base_layer|modules_to_save|original_module)(\.|$)")


def bare_name(name: str) -> str:
    return _BLOCKS.sub("layers.", _PREFIXES.sub("", _WRAPPERS.sub("", name)))


def is_buffer(name: str) -> bool:
    """Rope's frequencies and attention masks, which follow from the config."""
    return bool(_BUFFERS.search(name))


def is_adapter(name: str) -> bool:
    """PEFT's names in a model whose adapter is not merged."""
    return bool(_ADAPTERS.search(name))
