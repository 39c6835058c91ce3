"""What an engine's manifest says about text. The vocabulary is in tokenizer.json."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

TOKENIZER_FILE = "tokenizer.json"

_Penalty = Annotated[float, Meta(ge=-100, le=100)]


@dataclass(frozen=True)
class SamplingDefaults:
    """The model's own values for the fields that a request leaves out."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    stop: str | list[str] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None


@dataclass(frozen=True)
class TokenizerSpec:
    source: str | None = None
    """The vocabulary file that it was converted from. None if the checkpoint had no tokenizer."""
    bos_id: int | None = None
    end_ids: tuple[int, ...] = ()
    """Every token that a config, the generation config or the tokenizer names as an end."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    """Those that a template may name, such as `bos_token`."""
    split_special_tokens: bool = False
    """A special token's spelling in a prompt is encoded as ordinary text."""
    chat_templates: dict[str, str] = field(default_factory=dict)
    """By name. Chats use "default"."""
    sampling: SamplingDefaults = SamplingDefaults()
    unconverted: str | None = None
    """For an engine of format 1, which holds its checkpoint's own files: their `model_type`."""
