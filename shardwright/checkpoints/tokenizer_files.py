"""Which files make up a checkpoint's tokenizer, and how they are to be read."""

import base64
import binascii
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shardwright.models.families.family import Config, read_config
from shardwright.system import files

Kind = Literal["tokenizers", "sentencepiece", "llama3", "qwen", "gpt2"]

_DATA: dict[Kind, tuple[str, ...]] = {
    "tokenizers": ("tokenizer.json",),
    "sentencepiece": ("tokenizer.model",),
    "qwen": ("qwen.tiktoken",),
    "gpt2": ("vocab.json", "merges.txt"),
}
_TOKENIZER_CONFIG, _GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
_SETTINGS = (
    _TOKENIZER_CONFIG,
    _GENERATION_CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
)


@dataclass(frozen=True)
class TokenizerSpec:
    kind: Kind | None
    """None for a checkpoint that came without a tokenizer."""
    add_bos: bool = False
    """For sentencepiece. The other kinds settle it themselves."""
    end_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Keys:
    eos_token_id: int | list[int] = -1
    add_bos_token: bool | None = None


def wanted(names: Collection[str]) -> tuple[str, ...]:
    data = next((group for group in _DATA.values() if set(group) <= set(names)), ())
    return (*data, *(name for name in _SETTINGS if name in names))


def describe(folder: Path, names: Collection[str], config: Config) -> TokenizerSpec:
    def keys(name: str) -> _Keys:
        return read_config(files.read_json(folder / name, Config) if name in names else {}, _Keys)

    kind = next((kind for kind, group in _DATA.items() if group[0] in names), None)
    if kind == "sentencepiece" and _is_tiktoken(folder / _DATA[kind][0]):
        kind = "llama3"
    if kind == "gpt2" and config["model_type"] != "gpt2":  # other families split text differently
        kind = None
    add_bos = keys(_TOKENIZER_CONFIG).add_bos_token
    ends = [read_config(config, _Keys).eos_token_id, keys(_GENERATION_CONFIG).eos_token_id]
    end_ids = {token for end in ends for token in (end if isinstance(end, list) else [end])}
    return TokenizerSpec(
        kind,
        config["model_type"] != "baichuan" if add_bos is None else add_bos,
        tuple(sorted(end_ids - {-1})),
    )


def _is_tiktoken(path: Path) -> bool:
    """Llama 3 kept the name tokenizer.model for a file of lines `base64 rank`."""
    with path.open("rb") as file:
        token, _, rank = file.readline(256).partition(b" ")
    try:
        return bool(base64.b64decode(token, validate=True)) and rank.strip().isdigit()
    except binascii.Error:
        return False
