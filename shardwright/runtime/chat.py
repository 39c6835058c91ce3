"""A chat with tools and reasoning: from messages to a request, and from its text to a reply."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

from shardwright.models.families.call_formats import ReasoningFormat, reasoning_format_of
from shardwright.runtime.prompts import Prompts
from shardwright.runtime.request import Completion, Request
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import chat
from shardwright.tokenization.reply_grammar import reply_grammar
from shardwright.tokenization.reply_parser import Part, ReplyFormat, Text, Thinking
from shardwright.tokenization.tool_prompts import tool_template
from shardwright.tokenization.tools import Tool, ToolCall, read_tools


@dataclass(frozen=True)
class Chat:
    """The fields of OpenAI's chat completion that shape the prompt, and three of vLLM's."""

    messages: list[Any]
    _: KW_ONLY
    tools: list[Any] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    """None is true, unless the final message is to be continued."""
    continue_final_message: bool = False

    def render(self, prompts: Prompts) -> tuple[str, ReplyFormat]:
        """The prompt, and what a reply to it may hold."""
        tools, template = read_tools(self.tools), tool_template(prompts.spec)
        # A model that is told of tools may call one, whatever the choice.
        listed = [] if self.tool_choice == "none" else list(tools.values())
        messages, variables = template.adapt(self.messages, listed)
        variables |= self._variables()
        text = chat.render(prompts.spec, messages, variables)
        reasoning = reasoning_format_of(
            chat.choose_template(prompts.spec.chat_templates, with_tools="tools" in variables)
        )
        # With channels, every message ends as reasoning does.
        thinking = "optional" if template.format.has_channels else _thinking(text, reasoning)
        if self.continue_final_message:
            thinking = _thinking_within(str(messages[-1].get("content")), reasoning)
        format = ReplyFormat(
            calls=template.format,
            reasoning=reasoning,
            thinking=thinking,
            tools=self._callable(tools),
            parallel=self.parallel_tool_calls and self._chosen_name() is None,
        )
        return text, format

    def prepare(self, request: Request, prompts: Prompts) -> tuple[Request, ReplyFormat]:
        """`request` with this chat's prompt, and a grammar that leaves the reasoning free."""
        text, format = self.render(prompts)
        token_ids = prompts.require_tokenizer().added_ids
        must_call = self._mode() == "required"
        is_strict = any(tool.strict for tool in format.tools.values())
        holds_calls = is_strict or isinstance(self.tool_choice, dict)
        is_structured = request.response_format not in (None, {"type": "text"})
        request = replace(
            request.with_defaults(max_tokens=prompts.spec.sampling.max_tokens or prompts.longest),
            prompt=prompts.encode(text, add_special_tokens=False),
            grammar=reply_grammar(
                format, token_ids, request.response_format, must_call, holds_calls
            ),
            response_format=None,
            kept_special_tokens=tuple(token_ids[one] for one in format.markers & token_ids.keys()),
        )
        return request, replace(format, calls_first=is_structured)

    def _variables(self) -> dict[str, Any]:
        if self.continue_final_message and self.add_generation_prompt:
            raise ShardwrightError(
                "add_generation_prompt and continue_final_message cannot both be true."
            )
        variables: dict[str, Any] = {}
        if self.continue_final_message:
            variables |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        if self.reasoning_effort is not None:
            # Most templates know no effort, only one of these two switches.
            thinks = self.reasoning_effort != "none"
            variables |= {"enable_thinking": thinks, "thinking": thinks}
            variables["reasoning_effort"] = self.reasoning_effort
        return variables | self.chat_template_kwargs

    def _mode(self) -> str:
        match self.tool_choice:
            case "none" | "auto" | "required":
                return self.tool_choice
            case {"type": "function", "function": {"name": str()}}:
                return "required"
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode}}:
                return str(mode)
        raise ShardwrightError(
            'tool_choice is "none", "auto", "required", {"type": "function", "function": '
            '{"name": ...}} or {"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": '
            "[...]}}."
        )

    def _chosen_name(self) -> str | None:
        match self.tool_choice:
            case {"function": {"name": str(name)}}:
                return name
        return None

    def _callable(self, tools: dict[str, Tool]) -> dict[str, Tool]:
        """The prompt lists the others too, so that it stays in the prefix cache."""
        mode, names = self._mode(), list(tools)
        if (name := self._chosen_name()) is not None:
            names = [name]
        elif isinstance(self.tool_choice, dict):
            allowed = self.tool_choice["allowed_tools"].get("tools")
            names = list(read_tools(allowed if isinstance(allowed, list) else [allowed]))
        if unknown := [name for name in names if name not in tools]:
            raise ShardwrightError(f"tool_choice names '{unknown[0][:80]}', which is not in tools.")
        if mode == "required" and not names:
            raise ShardwrightError("tool_choice asks for a call, and there are no tools.")
        return {} if mode == "none" else {name: tools[name] for name in names}


FIELDS = frozenset(one.name for one in fields(Chat))


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    completion: Completion | None = None
    """What it was parsed from."""

    @classmethod
    def of(cls, parts: Iterable[Part], completion: Completion | None = None) -> "Reply":
        reply = cls(completion=completion)
        for part in parts:
            match part:
                case Text("content", text):
                    reply.content += text
                case Text("reasoning", text):
                    reply.reasoning += text
                case ToolCall():
                    reply.tool_calls.append(part)
        return reply


def split_fields(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of a Chat, and the rest."""
    own = {name: value for name, value in given.items() if name in FIELDS}
    return own, {name: value for name, value in given.items() if name not in FIELDS}


def _thinking(prompt: str, reasoning: ReasoningFormat | None) -> Thinking:
    end = prompt.rstrip()
    if reasoning and end.endswith(reasoning.open):
        return "begun"
    return "over" if reasoning and end.endswith(reasoning.close) else "optional"


def _thinking_within(message: str, reasoning: ReasoningFormat | None) -> Thinking:
    is_open = reasoning and message.rfind(reasoning.open) > message.rfind(reasoning.close)
    return "begun" if is_open else "over"
