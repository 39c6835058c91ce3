"""PEFT's adapter_config.json: what it says of a LoRA, and the settings that cannot be merged."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec

from shardwright.checkpoints.selection import check_is_json
from shardwright.system import files
from shardwright.system.errors import ShardwrightError

V = TypeVar("V")
_Rank = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]

# They matter only in training, or the tensors say the same.
_WITHOUT_EFFECT = (
    *("auto_mapping", "bias", "exclude_modules", "fan_in_fan_out", "inference_mode", "lora_bias"),
    *("layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core", "merge_weights"),
    *("qalora_group_size", "runtime_config", "task_type"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
)
# The others change the base model's weights before training.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoraConfig:
    peft_type: str
    peft_version: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    ensure_weight_tying: bool = False
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None

    def rank(self, module: str) -> int:
        """`module` has the full name that PEFT gives it."""
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def targets(self) -> list[str]:
        """The modules that it changes, as patterns of a `quantization_config`."""
        named = self.target_modules or []
        if isinstance(named, str):
            named = ["*" if named == "all-linear" else f"re:(?:{named})$"]
        parents = (name.rpartition(".")[0] or "experts" for name in self.target_parameters or ())
        return [*named, *parents]


def read_lora_config(path: Path) -> LoraConfig:
    check_is_json(path)
    given = {k: v for k, v in files.read_json(path, dict[str, Any]).items() if v is not None}
    if given.get("peft_type") != "LORA":
        refuse_adapter(f"peft_type={json.dumps(given.get('peft_type'))}")
    known = {*_WITHOUT_EFFECT, *(key.name for key in fields(LoraConfig))}
    for key, value in given.items():
        if value and key not in known:
            refuse_adapter(key)
    try:
        config = msgspec.convert(given, LoraConfig)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            _as_regex(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise ShardwrightError(f"{path} cannot be read: {error}.") from None
    if config.init_lora_weights not in _PLAIN_INITIALIZATIONS:
        refuse_adapter(f"init_lora_weights={json.dumps(config.init_lora_weights)}")
    return config


def refuse_adapter(setting: str) -> NoReturn:
    raise ShardwrightError(
        f"The adapter has {setting}, which Shardwright does not merge: it merges LoRA, rsLoRA and "
        "DoRA into an unchanged base. If PEFT's merge_and_unload takes it, build from the result."
    )


def _first_match(patterns: Mapping[str, V], module: str, default: V) -> V:
    return next((value for key, value in patterns.items() if _as_regex(key).match(module)), default)


def _as_regex(pattern: str) -> re.Pattern[str]:
    """It matches the end of a name, from a dot on."""
    return re.compile(rf"(.*\.)?({pattern})$")
