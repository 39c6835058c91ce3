"""Reading the body of a completion or chat request, as OpenAI defines them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from shardwright.runtime import json_requests
from shardwright.runtime.prompts import Prompts
from shardwright.runtime.request import FIELDS, Request
from shardwright.system import files
from shardwright.system.errors import ShardwrightError, suggestion

_MOST_CHOICES = 1024
_LONGEST_STOP = 256
_SAMPLING = FIELDS - {"prompt"}
# These say nothing about the answer.
_IGNORED = {
    "metadata",
    "model",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Clients send these unasked, so each is taken at the values that leave it off.
_UNSUPPORTED: dict[str, list[object]] = {
    "best_of": [1],
    "function_call": ["none"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)


class _CompletionBody(_Body):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: int | None = None


class _ChatBody(_Body):
    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False


Body = TypeVar("Body", bound=_Body)


@dataclass(frozen=True)
class Question:
    requests: list[Request]
    """One for each choice, checked, with token ids for a prompt."""
    prompt_tokens: int
    stream: bool
    stream_usage: bool
    logprobs: bool
    echoes: list[str]
    """What each choice's text begins with."""


def read_completion(data: bytes, prompts: Prompts) -> Question:
    body, sampling = _parse(data, _CompletionBody)
    if body.logprobs not in (None, 0, 1) or (body.echo and body.logprobs is not None):
        raise ShardwrightError(
            "Only generated tokens have log-probabilities: set logprobs to 0 or 1, without echo."
        )
    given = _each_prompt(body.prompt)
    if len(given) * body.n > _MOST_CHOICES:
        raise ShardwrightError(f"n times the number of prompts may be {_MOST_CHOICES} at most.")
    echoes = [_text(prompt, prompts) if body.echo else "" for prompt in given]
    requests = [replace(sampling, prompt=prompt) for prompt in given]
    return _question(body, requests, echoes, body.logprobs is not None, prompts)


def read_chat(data: bytes, prompts: Prompts) -> Question:
    body, request = _parse(data, _ChatBody)
    if body.n > _MOST_CHOICES:
        raise ShardwrightError(f"n may be {_MOST_CHOICES} at most.")
    if body.max_completion_tokens is not None:
        request = replace(request, max_tokens=body.max_completion_tokens)
    request = request.with_defaults(max_tokens=prompts.spec.sampling.max_tokens or prompts.longest)
    tokens = prompts.chat(json_requests.messages(body.messages), body.chat_template_kwargs)
    return _question(body, [replace(request, prompt=tokens)], [""], body.logprobs, prompts)


def _parse(data: bytes, kind: type[Body]) -> tuple[Body, Request]:
    """The endpoint's own fields, and a request that lacks only its prompt."""
    given = json_requests.given_fields(files.parse_json(data, dict, "The request's JSON"))
    known = {*kind.__struct_fields__, *_SAMPLING, *_IGNORED}
    for name in sorted(given.keys() - known):
        if name not in _UNSUPPORTED:
            raise ShardwrightError(f"Unknown field '{name[:80]}'. {suggestion(name[:80], known)}")
        if given[name] not in _UNSUPPORTED[name]:
            raise ShardwrightError(f"This server does not support {name}. Leave it out.")
    request = json_requests.convert(given | {"prompt": []}, Request)
    body = json_requests.convert(given, kind)
    if any(len(stop) > _LONGEST_STOP for stop in request.stops):
        raise ShardwrightError(f"A stop string may have {_LONGEST_STOP} characters at most.")
    return body, request


def _each_prompt(prompt: str | list[int | str | list[int]]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise ShardwrightError("prompt is text, a list of token ids, or a list of several such.")
    return cast(list[str | list[int]], [prompt] if kinds <= {int} else prompt)


def _text(prompt: str | list[int], prompts: Prompts) -> str:
    if isinstance(prompt, str):
        return prompt
    return prompts.tokenizer.decode(prompts.tokens(prompt, room=1)) if prompts.tokenizer else ""


def _question(
    body: _Body, requests: list[Request], echoes: list[str], logprobs: bool, prompts: Prompts
) -> Question:
    admitted = [prompts.admit(request) for request in requests]
    return Question(
        [choice for request in admitted for choice in _choices(request, body.n)],
        sum(len(request.prompt) for request in admitted),
        body.stream,
        bool(body.stream_options.include_usage),
        logprobs,
        [echo for echo in echoes for _ in range(body.n)],
    )


def _choices(request: Request, count: int) -> Iterator[Request]:
    """With one seed for all, they would all be the same."""
    for number in range(count):
        yield request if request.seed is None else replace(request, seed=request.seed + number)
