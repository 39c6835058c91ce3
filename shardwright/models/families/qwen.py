"""The dense models of Qwen 2, 2.5 and 3."""

from dataclasses import dataclass

from shardwright.models.families import llama
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config, sliding_windows
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Qwen2Keys(llama.CommonKeys):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    """Despite its name, the layers from this one on are those that slide."""
    layer_types: list[str] | None = None

    @property
    def windows(self) -> list[int]:
        window = self.sliding_window if self.use_sliding_window else None
        kinds = self.layer_types or [
            "sliding_attention" if window and layer >= self.max_window_layers else "full_attention"
            for layer in range(self.num_hidden_layers)
        ]
        return sliding_windows(kinds, self.num_hidden_layers, window)


@dataclass(frozen=True)
class _Qwen3Keys(_Qwen2Keys):
    head_dim: Size | None = 128
    attention_bias: bool = False


class Qwen2(Family):
    title = "Qwen 2"
    model_types = ("qwen2",)
    keys = _Qwen2Keys

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Qwen2Keys)
        return keys.model(config, keys.rope(config), keys.windows, qkv_bias=True)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return llama.NAMES


class Qwen3(Family):
    title = "Qwen 3 (dense)"
    model_types = ("qwen3",)
    keys = _Qwen3Keys

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Qwen3Keys)
        bias = keys.attention_bias
        return keys.model(
            config, keys.rope(config), keys.windows, qk_norm=keys.norm, qkv_bias=bias, out_bias=bias
        )

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return llama.NAMES
