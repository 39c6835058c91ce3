"""`shardwright generate`: answer one prompt, or a file of requests."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from shardwright.runtime.engine import Engine
from shardwright.runtime.request import FIELDS, Completion, Request
from shardwright.system import files
from shardwright.system.errors import ShardwrightError, suggestion

_MAX_INPUT_BYTES = 1 << 30


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if (options.prompt is None) == (options.input is None):
        parser.error("give either a prompt or --input")
    settings = {
        name: value for name, value in vars(options).items() if name in FIELDS and value is not None
    }
    requests = None if options.input is None else list(_read_requests(options.input, settings))
    with Engine.load(options.engine, device=options.device) as engine:
        if engine.caveat:
            print(engine.caveat, file=sys.stderr)
        if requests is not None:
            return _answer_all(engine, requests)
        if options.chat:
            settings["prompt"] = engine.chat_prompt([{"role": "user", "content": options.prompt}])
        for piece in engine.stream(**{"temperature": 0, "max_tokens": 64, **settings}):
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
        "--chat", action="store_true", help="put the prompt in the model's chat template"
    )
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"))
    for name, kind in (
        ("max-tokens", int),
        ("temperature", float),
        ("top-p", float),
        ("top-k", int),
        ("seed", int),
        ("repetition-penalty", float),
    ):
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--stop", action="append", help="may be given several times")
    return parser


def _read_requests(path: Path, defaults: dict[str, Any]) -> Iterator[tuple[int, Request | str]]:
    """Each line's number, with its request or what is wrong with it."""
    text = (
        sys.stdin.read().lstrip("\ufeff")
        if str(path) == "-"
        else files.read_text(path, _MAX_INPUT_BYTES)
    )
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                yield number, _parse_request(line, defaults)
            except (ShardwrightError, msgspec.ValidationError) as error:
                yield number, str(error)


def _parse_request(line: str, defaults: dict[str, Any]) -> Request:
    given = {
        key: value
        for key, value in files.parse_json(line, dict, "The JSON").items()
        if value is not None
    }
    for key in given.keys() - FIELDS - {"model", "user"}:
        raise ShardwrightError(f"Unknown field '{key}'. {suggestion(key, FIELDS)}")
    return msgspec.convert(defaults | given, Request)


def _answer_all(engine: Engine, requests: list[tuple[int, Request | str]]) -> int:
    answers, failed = engine.completions(r for _, r in requests if isinstance(r, Request)), False
    for number, request in tqdm(requests, unit="request", leave=False, delay=1, disable=None):
        completion = (
            next(answers)
            if isinstance(request, Request)
            else Completion(finish_reason="error", error=request)
        )
        line = asdict(completion)
        if completion.error:
            failed = True
            tqdm.write(f"error: line {number}: {completion.error}", file=sys.stderr)
        else:
            del line["error"]
        tqdm.write(json.dumps(line), file=sys.stdout)
        sys.stdout.flush()
    return int(failed)
