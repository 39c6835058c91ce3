"""`shardwright generate`: answer one prompt, or a file of requests."""

import argparse
import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardwright.cli import load_flags
from shardwright.runtime import json_requests
from shardwright.runtime.engine import Engine
from shardwright.runtime.request import FIELDS, Request
from shardwright.system.errors import ShardwrightError, suggestion
from shardwright.tokenization import json_lines

_LINE_FIELDS = FIELDS | {"messages", "chat_template_kwargs"}
_IGNORED_FIELDS = {"model", "user"}

Lines = Iterable[tuple[int, str]]


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if (options.prompt is None) == (options.input is None):
        parser.error("give either a prompt or --input")
    flags = {
        name: value for name, value in vars(options).items() if name in FIELDS and value is not None
    }
    lines = None if options.input is None else _open(options.input)
    with Engine.load(options.engine, **load_flags.given(options)) as engine:
        if engine.caveat:
            print(engine.caveat, file=sys.stderr)
        if lines is not None:
            return _answer_all(engine, lines, flags, options.chat)
        request = _request(engine, {"temperature": 0, "max_tokens": 64, **flags}, options.chat)
        for piece in engine.stream(request):
            print(piece.text, end="\n" if piece.finish_reason else "", flush=True)
            if piece.error:
                raise ShardwrightError(piece.error)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardwright generate", description="Generate with an engine.")
    parser.add_argument("engine", type=Path, help="the engine's folder")
    parser.add_argument(
        "prompt", nargs="?", help="text to continue: greedily and for 64 tokens, unless told"
    )
    parser.add_argument(
        "--input", type=Path, metavar="REQUESTS.jsonl", help="one JSON request a line; - for stdin"
    )
    parser.add_argument(
        "--chat", action="store_true", help="put each prompt in the model's chat template"
    )
    for name, kind in (
        ("max-tokens", int),
        ("temperature", float),
        ("top-p", float),
        ("top-k", int),
        ("min-p", float),
        ("seed", int),
        ("repetition-penalty", float),
    ):
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--stop", action="append", help="may be given several times")
    load_flags.add_to(parser)
    return parser


def _open(path: Path) -> Lines:
    """The first line is read now, so that a wrong file is named before the engine loads."""
    if str(path) == "-":
        lines = json_lines.numbered(sys.stdin.buffer, "The input")
    elif path.exists() and not path.is_dir():
        lines = json_lines.numbered(path.open("rb"), str(path))
    else:
        raise ShardwrightError(f"{path} is not a file.")
    return chain(list(islice(lines, 1)), lines)


def _answer_all(engine: Engine, lines: Lines, flags: dict[str, Any], chat: bool) -> int:
    numbers: deque[int] = deque()  # of the lines that are read and not yet answered

    def requests() -> Iterator[Request | ShardwrightError]:
        for number, line in lines:
            numbers.append(number)
            try:
                given = json_requests.given_fields(json_lines.parse(line, "The JSON"))
                yield _request(engine, flags | given, chat)
            except ShardwrightError as error:
                yield error

    status, completions = 0, engine.completions(requests())
    for completion in tqdm(completions, unit="request", leave=False, delay=1, disable=None):
        number = numbers.popleft()
        answer = {name: value for name, value in vars(completion).items() if value is not None}
        if completion.error:
            status = 1
            tqdm.write(f"error: line {number}: {completion.error}", file=sys.stderr)
        tqdm.write(json.dumps(answer), file=sys.stdout)
        sys.stdout.flush()
    return status


def _request(engine: Engine, fields: dict[str, Any], chat: bool) -> Request:
    """With `chat`, a prompt is the one message of a user."""
    if unknown := sorted(fields.keys() - _LINE_FIELDS - _IGNORED_FIELDS):
        name = unknown[0][:80]
        raise ShardwrightError(f"Unknown field '{name}'. {suggestion(name, _LINE_FIELDS)}")
    if "messages" in fields and "prompt" in fields:
        raise ShardwrightError("Give either prompt or messages, not both.")
    messages = fields.get("messages")
    if chat and "prompt" in fields:
        if not isinstance(fields["prompt"], str):
            raise ShardwrightError(
                "With --chat, a prompt must be text. For token ids, leave it out."
            )
        messages = [{"role": "user", "content": fields["prompt"]}]
    if messages is not None:
        variables = json_requests.convert(fields.get("chat_template_kwargs", {}), dict[str, Any])
        fields = fields | {
            "prompt": engine.chat_prompt(json_requests.messages(messages), variables)
        }
    elif "chat_template_kwargs" in fields:
        raise ShardwrightError("chat_template_kwargs needs messages, or --chat.")
    return json_requests.convert(fields, Request)
