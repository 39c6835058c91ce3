"""The source's own config file, for the reference. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shardwright.checkpoints import tokenizer_files
from shardwright.checkpoints.source import Source
from shardwright.models.config import Corrections
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.system import files

Config = dict[str, Any]

# Facts that are in no config file, so convert has taken them from shapes or from the user.
_INFERRED = {
    "meta-llama": ("ffn_dim", "vocab_size", "max_seq_len", "rope_scaling_factor"),
    "baichuan": ("position_embedding", "norm_head"),
}
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "kimi_k25": "kimi_k2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_REFINED_WEB_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
}
_LENGTH_KEYS = ("max_position_embeddings", "original_max_position_embeddings", "seq_length")


@dataclass(frozen=True)
class Original:
    """What an engine was built from."""

    source: Source
    corrections: Corrections
    quantized: QuantizedCheckpoint
    """It has what the quantize stage made of the weights."""

    @cached_property
    def config(self) -> Config:
        return _read_text_config(self.source, self.corrections, self.quantized.checkpoint.config)

    def tokenizer_folder(self, scratch: Path) -> Path:
        """With an adapter's files over those of its base."""
        source, adapter = self.source, self.quantized.checkpoint.adapter
        if not (adapter and adapter.extras):
            return source.folder
        scratch.mkdir()
        paths = ({name: one.folder / name for name in one.extras} for one in (source, adapter))
        tokenizer_files.overlay(scratch, *paths)
        (scratch / source.selection.config).symlink_to(source.folder / source.selection.config)
        return scratch


def _read_text_config(source: Source, corrections: Corrections, converted: Config) -> Config:
    """With the user's overrides. Of `converted`, only what no file says is taken."""
    config: Config = files.read_json(source.folder / source.selection.config, dict)
    if source.selection.config == "params.json":
        config = config.get("model", config) | {"model_type": "meta-llama"}
    quantization = config.get("quantization_config") or config.get("compression_config")
    if text_type := _TEXT_TYPES.get(config["model_type"]):
        text = config.get("text_config", config) or {}
        is_named = text is not config and "model_type" in text
        config = text | {"model_type": text["model_type"] if is_named else text_type}
    if quantization:
        config["quantization_config"] = quantization
    if config["model_type"] == "kimi_k2":  # its published code is DeepSeek V3's
        config["model_type"] = "deepseek_v3"
    if config["model_type"].startswith("RefinedWeb"):
        config = _as_falcon(config)
    inferred = _INFERRED.get(config["model_type"], ())
    config |= {key: converted[key] for key in inferred if key in converted}
    return config | corrections.overrides


def boundaries(config: Mapping[str, Any]) -> set[int]:
    """The positions past which a model may compute differently."""
    keys = [*_LENGTH_KEYS, *(["sliding_window"] if config.get("use_sliding_window", True) else [])]
    found = {value for key in keys if isinstance(value := config.get(key), int)}
    for key in ("rope_scaling", "rope_parameters", "full_attention", "sliding_attention"):
        if isinstance(config.get(key), dict):
            found |= boundaries(config[key])
    return found


def _as_falcon(config: Config) -> Config:
    """The names that Falcon had before transformers had a class for it."""
    renamed = {_REFINED_WEB_KEYS.get(key, key): value for key, value in config.items()}
    grouped = config["model_type"] == "RefinedWeb"
    defaults = {"multi_query": False, "new_decoder_architecture": grouped}
    return defaults | renamed | {"model_type": "falcon"}
