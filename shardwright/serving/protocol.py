"""Reading the body of a completion or chat request, as OpenAI defines them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from shardwright.runtime import chat, json_requests
from shardwright.runtime.chat import Chat
from shardwright.runtime.prompts import Prompts
from shardwright.runtime.request import FIELDS, Request
from shardwright.system import files
from shardwright.system.errors import ShardwrightError, suggestion
from shardwright.tokenization.reply_parser import ReplyFormat

Json = dict[str, Any]

_MOST_CHOICES = 1024
_LONGEST_STOP = 256
_MOST_GRAMMAR_BYTES = 1 << 24  # over all choices, as each has a copy
SAMPLING = FIELDS - {"prompt", "prompt_logprobs"}
# These say nothing about the answer, or are hints that a server is free to pass over.
_IGNORED = {
    "max_tool_calls",
    "metadata",
    "model",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "store",
    "user",
    "verbosity",
}
# Clients send these unasked, so each is taken at the values that leave it off.
_UNSUPPORTED: dict[str, list[object]] = {
    "audio": [],
    "background": [False],
    "best_of": [1],
    "context_management": [[]],
    "function_call": ["none"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "web_search_options": [],
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's way to give a `response_format`."""

    json: Json | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None

    def formats(self) -> Iterator[Json]:
        if isinstance(schema := self.json, str):
            schema = files.parse_json(schema, dict, "structured_outputs.json")
        if schema is not None:
            yield {"type": "json_schema", "json_schema": {"schema": schema}}
        if self.json_object:
            yield {"type": "json_object"}
        for kind in ("regex", "choice"):
            if (value := getattr(self, kind)) is not None:
                yield {"type": kind, kind: value}


class _Body(Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    structured_outputs: _StructuredOutputs | None = None


class _CompletionBody(_Body):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None


class _ChatBody(_Body):
    max_completion_tokens: int | None = None
    logprobs: bool = False


Body = TypeVar("Body", bound=_Body)


@dataclass(frozen=True, kw_only=True)
class Question:
    requests: list[Request]
    """One for each choice, checked, with token ids for a prompt."""
    n: int
    """The choices for each prompt, which stand together."""
    stream: bool
    stream_usage: bool
    logprobs: bool
    echoes: list[str] | None = None
    """For each prompt, the text that its choices begin with."""
    scores_only: bool = False
    """`max_tokens` is 0. The engine still draws one token, which is dropped."""
    reply_format: ReplyFormat | None = None
    """Of a chat."""
    repeated: Json = field(default_factory=dict)
    """Fields of the body that the answer must repeat."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests[:: self.n])


def read_completion(data: bytes, prompts: Prompts) -> Question:
    given = read_fields(data, {*_CompletionBody.__struct_fields__, *SAMPLING})
    scores_only = given.get("max_tokens") == 0 and given.get("echo") is True
    body, sampling = _parse(given | {"max_tokens": 1} if scores_only else given, _CompletionBody)
    each = _each_prompt(body.prompt)
    if len(each) * body.n > _MOST_CHOICES:
        raise ShardwrightError(f"n times the number of prompts may be {_MOST_CHOICES} at most.")
    logprobs = body.logprobs is not None
    sampling = replace(
        sampling,
        top_logprobs=(body.logprobs or sampling.top_logprobs) if logprobs else 0,
        prompt_logprobs=body.echo and logprobs,
    )
    # Admitted once with no prompt to speak of, so that all prompts share one grammar.
    if sampling.response_format:
        grammar = prompts.admit(replace(sampling, prompt=[0])).grammar
        sampling = replace(sampling, response_format=None, grammar=grammar)
    requests = [prompts.admit(replace(sampling, prompt=prompt)) for prompt in each]
    return replace(
        _question(body, requests, logprobs),
        echoes=[_text(prompt, prompts) for prompt in each] if body.echo else None,
        scores_only=scores_only,
    )


def read_chat(data: bytes, prompts: Prompts) -> Question:
    known = {*_ChatBody.__struct_fields__, *SAMPLING, *chat.FIELDS}
    return chat_question(read_fields(data, known), prompts)


def chat_question(given: Json, prompts: Prompts) -> Question:
    body, request = _parse(given, _ChatBody)
    if body.n > _MOST_CHOICES:
        raise ShardwrightError(f"n may be {_MOST_CHOICES} at most.")
    if request.top_logprobs and not body.logprobs:
        raise ShardwrightError("top_logprobs needs logprobs to be true.")
    if body.max_completion_tokens is not None:
        request = replace(request, max_tokens=body.max_completion_tokens)
    request, format = read_messages(given).prepare(request, prompts)
    return replace(_question(body, [prompts.admit(request)], body.logprobs), reply_format=format)


def read_messages(given: Json) -> Chat:
    asked = json_requests.convert(given, Chat)
    return replace(asked, messages=json_requests.messages(asked.messages))


def read_fields(data: bytes, known: Collection[str]) -> Json:
    """The body's fields that are `known`. Any other must be one that changes no answer."""
    given = json_requests.given_fields(files.parse_json(data, dict, "The request's JSON"))
    for name in sorted(given.keys() - known - _IGNORED):
        if name not in _UNSUPPORTED:
            hint = suggestion(name[:80], {*known, *_IGNORED})
            raise ShardwrightError(f"Unknown field '{name[:80]}'. {hint}")
        if given[name] not in _UNSUPPORTED[name]:
            raise ShardwrightError(f"This endpoint does not support {name}. Leave it out.")
    return {name: value for name, value in given.items() if name in known}


def _parse(given: Json, kind: type[Body]) -> tuple[Body, Request]:
    """The endpoint's own fields, and a request that lacks only its prompt."""
    request = json_requests.convert(given | {"prompt": []}, Request)
    body = json_requests.convert(given, kind)
    if any(len(stop) > _LONGEST_STOP for stop in request.stops):
        raise ShardwrightError(f"A stop string may have {_LONGEST_STOP} characters at most.")
    for format in body.structured_outputs.formats() if body.structured_outputs else ():
        if request.response_format not in (None, {"type": "text"}):
            raise ShardwrightError("Give one format, in response_format or structured_outputs.")
        request = replace(request, response_format=format)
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
    return prompts.tokenizer.decode(prompt) if prompts.tokenizer else ""


def _question(body: _Body, admitted: list[Request], logprobs: bool) -> Question:
    if len(admitted) * body.n * len(admitted[0].grammar or "") > _MOST_GRAMMAR_BYTES:
        raise ShardwrightError("The schema is too large for this many choices. Ask for fewer.")
    return Question(
        requests=[choice for request in admitted for choice in _choices(request, body.n)],
        n=body.n,
        stream=body.stream,
        stream_usage=bool(body.stream_options.include_usage),
        logprobs=logprobs,
    )


def _choices(request: Request, count: int) -> Iterator[Request]:
    """With one seed for all, they would all be the same."""
    for number in range(count):
        yield request if request.seed is None else replace(request, seed=request.seed + number)
