"""Mistral: Llama with a sliding window, and no biases."""

from dataclasses import dataclass

from shardwright.models.families import llama
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config, sliding_windows
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Keys(llama.CommonKeys):
    intermediate_size: Size = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None


class Mistral(Family):
    title = "Mistral"
    model_types = ("mistral", "ministral")
    keys = _Keys

    def text_config(self, config: Config) -> Config:
        """transformers loads a Mistral that has `layer_types` with Ministral's class."""
        return config | {"model_type": "ministral"} if "layer_types" in config else config

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        windows = [keys.sliding_window or 0] * keys.num_hidden_layers
        if keys.layer_types is not None:
            windows = sliding_windows(keys.layer_types, len(windows), keys.sliding_window)
        return keys.model(config, keys.rope(config), windows)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return llama.NAMES
