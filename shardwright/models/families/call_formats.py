"""How each family writes tool calls and reasoning. A chat template's text tells which it is.

One entry serves to parse a reply, to constrain it, and to write a call back into a chat's history.
"""

# ruff: noqa: RUF001

from dataclasses import astuple, dataclass, replace


@dataclass(frozen=True)
class Tags:
    """Arguments as a run of `key_open KEY key_close VALUE value_close`. Text has no quotes."""

    key_open: str
    key_close: str
    value_close: str
    separator: str = ""
    quote: str | None = None
    """If set, the arguments are an object in braces, with bare keys and this around each string."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls read `section_open CALL separator CALL ... section_close`.

    A CALL is `call_open NAME name_close ARGUMENTS call_close`. A reader takes any whitespace around
    a marker, and a writer keeps to what stands here.
    """

    signs: tuple[str, ...]
    """A chat template of this format holds all of them."""
    section_open: str = ""
    call_open: str = ""
    name_close: str | None = None
    """None if the name and the arguments are the keys of one JSON object."""
    call_close: str = ""
    separator: str = ""
    section_close: str = ""
    arguments_key: str = "arguments"
    tags: Tags | None = None
    """None if the arguments are JSON."""
    name_form: str = "{name}"
    """With the call's `number` in the chat."""
    id_form: str | None = None
    """The same for a call's id in the history, if the template or the model needs a certain one."""
    other_openings: tuple[str, ...] = ()
    """What the model may write in place of the first marker."""
    answer_open: str = ""
    has_channels: bool = False
    """A reply is a run of messages, each with a header that names its channel or its function."""
    parallel: bool = True

    @property
    def is_marked(self) -> bool:
        """If no marker comes first, only its name tells a call from an answer in JSON."""
        return bool(self.section_open or self.call_open)

    @property
    def forms(self) -> list[str]:
        """All that a model writes around names and values."""
        forms = [self.section_open, self.call_open, self.name_close, self.call_close]
        forms += [self.section_close, *self.other_openings, CALL_ID_MARKER]
        return list(filter(None, forms + (list(astuple(self.tags)) if self.tags else [])))


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str


HERMES = CallFormat(  # Qwen2.5, Qwen3 and Granite 4
    signs=("<tool_call>",), call_open="<tool_call>\n", call_close="\n</tool_call>", separator="\n"
)
_GLM = CallFormat(
    signs=("<arg_key>", "\n</tool_call>"),
    call_open="<tool_call>",
    name_close="\n",
    call_close="</tool_call>",
    separator="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
)
_DEEPSEEK = CallFormat(
    signs=("<｜tool▁calls▁begin｜>",),
    section_open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    name_close="<｜tool▁sep｜>",
    call_close="<｜tool▁call▁end｜>",
    section_close="<｜tool▁calls▁end｜>",
)
_MISTRAL_ID = "call{number:05}"  # its templates refuse any but nine letters and digits

CALL_FORMATS = {
    "harmony": CallFormat(
        signs=("<|channel|>", "<|message|>"),
        call_open="<|channel|>commentary to=functions.",
        name_close=" <|constrain|>json<|message|>",
        answer_open="<|channel|>final<|message|>",
        has_channels=True,
        parallel=False,
    ),
    "qwen-xml": CallFormat(  # Qwen3-Coder, and Qwen3.5 on
        signs=("<tool_call>", "<function=", "<parameter="),
        call_open="<tool_call>\n<function=",
        name_close=">\n",
        call_close="</function>\n</tool_call>",
        separator="\n",
        tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    "glm-4.5": _GLM,
    "glm-4.7": replace(
        _GLM,
        signs=("<arg_key>",),
        name_close="",
        separator="",
        tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    "gemma-4": CallFormat(
        signs=("<|tool_call>",),
        call_open="<|tool_call>call:",
        name_close="",
        call_close="<tool_call|>",
        tags=Tags("", ":", "", separator=",", quote='<|"|>'),
    ),
    "kimi": CallFormat(
        signs=("<|tool_calls_section_begin|>",),
        section_open="<|tool_calls_section_begin|>",
        call_open="<|tool_call_begin|>",
        name_close="<|tool_call_argument_begin|>",
        call_close="<|tool_call_end|>",
        section_close="<|tool_calls_section_end|>",
        name_form="functions.{name}:{number}",
        id_form="functions.{name}:{number}",
    ),
    "deepseek-v3": replace(
        _DEEPSEEK,
        signs=(*_DEEPSEEK.signs, "```json"),
        call_open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        name_close="\n```json\n",
        call_close="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "mistral": CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        call_open="[TOOL_CALLS]",
        name_close="[ARGS]",
        id_form=_MISTRAL_ID,
    ),
    "mistral-list": CallFormat(  # 7B v0.3, Mixtral, Nemo and Small 3.1
        signs=("[TOOL_CALLS]",),
        section_open="[TOOL_CALLS][",
        separator=", ",
        section_close="]",
        id_form=_MISTRAL_ID,
    ),
    "granite-3": CallFormat(
        signs=("<|tool_call|>",),
        section_open="<|tool_call|>[",
        separator=", ",
        section_close="]",
        other_openings=("<tool_call>",),
    ),
    "hermes": HERMES,
    "llama-3": CallFormat(
        signs=("<|start_header_id|>", "ipython"),
        separator="; ",
        arguments_key="parameters",
        other_openings=("<|python_tag|>",),
        parallel=False,
    ),
}
"""The first whose signs a template has is the model's."""

REASONING_FORMATS = {
    "<|channel|>analysis": ReasoningFormat(
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
    ),
    "</think>": ReasoningFormat("<think>", "</think>"),
    "[/THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "<channel|>": ReasoningFormat("<|channel>thought", "<channel|>"),
}
"""By a sign in the template."""

CALL_ID_MARKER = "[CALL_ID]"
"""Mistral Small 3.2 may write this and an id after a function's name."""


def call_format_of(template: str) -> CallFormat | None:
    found = (one for one in CALL_FORMATS.values() if all(sign in template for sign in one.signs))
    return next(found, None)


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    return next((one for sign, one in REASONING_FORMATS.items() if sign in template), None)
