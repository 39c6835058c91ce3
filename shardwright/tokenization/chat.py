"""Turning messages into a prompt with the checkpoint's chat template."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardwright.system.errors import ShardwrightError, suggestion
from shardwright.tokenization.spec import TokenizerSpec

Message = Mapping[str, Any]

# OpenAI's keys, and the names that servers give to a model's reasoning.
_MESSAGE_KEYS = {
    "annotations",
    "audio",
    "content",
    "function_call",
    "name",
    "parsed",
    "reasoning",
    "reasoning_content",
    "refusal",
    "role",
    "thinking",
    "tool_call_id",
    "tool_calls",
}
_RESERVED_VARIABLES = {"chat_template", "conversations", "messages", "return_assistant_tokens_mask"}


def render(spec: TokenizerSpec, messages: Iterable[Message], variables: Mapping[str, Any]) -> str:
    """The text that asks for the assistant's next turn, as `apply_chat_template` writes it."""
    template = choose_template(spec.chat_templates, with_tools=variables.get("tools") is not None)
    conversation = [_checked(message, template) for message in messages]
    if not conversation:
        raise ShardwrightError("There are no messages. A chat needs at least one.")
    if reserved := sorted(_RESERVED_VARIABLES & variables.keys()):
        raise ShardwrightError(f"chat_template_kwargs cannot set {reserved[0]}. Leave it out.")

    # transformers' renderer runs the template in Jinja's sandbox. It needs no torch.
    from transformers.utils.chat_template_utils import render_jinja_template

    given: dict[str, Any] = {"add_generation_prompt": True, **spec.special_tokens, **variables}
    try:
        rendered = render_jinja_template([conversation], chat_template=template, **given)
    except Exception as error:  # a template's expressions can raise anything
        raise ShardwrightError(f"The chat template refused these messages: {error}") from None
    return str(rendered[0][0])


def choose_template(templates: Mapping[str, str], with_tools: bool) -> str:
    if with_tools and "tool_use" in templates:
        return templates["tool_use"]
    if "default" not in templates:
        raise ShardwrightError("This model has no chat template. Give it a plain prompt.")
    return templates["default"]


def as_dict(message: Message) -> dict[str, Any]:
    """A copy, without its nulls."""
    if not isinstance(message, Mapping):
        raise ShardwrightError('A message has the form {"role": "user", "content": "..."}.')
    return {key: value for key, value in message.items() if value is not None}


def _checked(message: Message, template: str) -> dict[str, Any]:
    """A key that is unusual, and that the template never names, is a typo."""
    given = as_dict(message)
    for key in sorted(given.keys() - _MESSAGE_KEYS):
        if not re.search(rf"[.'\"]{re.escape(key[:80])}\b", template):
            raise ShardwrightError(
                f"Unknown key '{key[:80]}' in a message. {suggestion(key[:80], _MESSAGE_KEYS)}"
            )
    return given
