"""Tokens per second through `shardwright serve` and through Engine, free and held to a schema.

python benchmarks/serving.py ENGINE [--clients 64] [--input 128] [--output 128] [--rounds 3]

In a round, all clients connect at once and each streams one answer to a random prompt. The
clients are this process, and they parse nothing until the clock has stopped. Both engines are
loaded at once, and the four loads take turns. An engine with no tokenizer gets a synthetic one.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from synthetic_tokenizer import linked_engine

from shardwright import Engine
from shardwright.kernels.operands import PAGE
from shardwright.runtime.benchmark import Case, measure

RECORD = {
    "name": {"type": "string", "maxLength": 60},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
}
# Too long for any answer to finish, so that every load has the same number of tokens.
SCHEMA = {
    "type": "array",
    "minItems": 200,
    "items": {
        "type": "object",
        "properties": RECORD,
        "required": list(RECORD),
        "additionalProperties": False,
    },
}
LOADS = {
    "free": {},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
}


class Client(asyncio.Protocol):
    def __init__(self, request):
        self.request, self.received, self.first_token = request, [], None
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        transport.write(self.request)

    def data_received(self, data):
        self.received.append(data)
        if self.first_token is None and b"data: " in data:
            self.first_token = time.perf_counter()

    def connection_lost(self, error):
        self.done.set_result(None)

    def tokens(self):
        events = re.findall(rb"^data: (\{.*)$", b"".join(self.received), re.MULTILINE)
        return sum(len(json.loads(event)["choices"][0]["token_ids"]) for event in events)


def http_request(prompt, case, load):
    settings = {"max_tokens": case.output_tokens, "temperature": 0, "ignore_eos": True} | load
    body = json.dumps({"prompt": prompt, "stream": True, **settings})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


async def one_round(port, case, prompts, load):
    loop = asyncio.get_running_loop()
    clients = [Client(http_request(prompt, case, load)) for prompt in prompts]

    async def ask(client):
        await loop.create_connection(lambda: client, "127.0.0.1", port)
        await client.done

    started = time.perf_counter()
    await asyncio.gather(*map(ask, clients))
    seconds = time.perf_counter() - started
    for client in clients:
        if client.tokens() != case.output_tokens:
            sys.exit(f"An answer is incomplete: {b''.join(client.received)[-500:]}")
    return {
        "tokens_per_second": len(clients) * case.output_tokens / seconds,
        "first_token_ms": 1000 * statistics.median(c.first_token - started for c in clients),
    }


@contextlib.contextmanager
def server(folder):
    command = [sys.executable, "-P", "-m", "shardwright", "serve", folder, "--port", "0"]
    environment = {k: v for k, v in os.environ.items() if k != "SHARDWRIGHT_API_KEY"}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


def port_of(process):
    """Waits for it to listen. None if it has ended."""
    for line in process.stderr:
        print(line, end="", file=sys.stderr)
        if address := re.search(r":(\d+)/v1$", line):
            return int(address[1])
    return None


def compare(engine, port, case, rounds):
    random, vocab, rates = np.random.default_rng(0), engine.manifest.spec.vocab, {}
    for number in range(1 + rounds):  # the first warms up
        print(f"round {number}:", end="")
        for way in ("Engine", "server") if port else ("Engine",):
            for name, load in LOADS.items():
                if way == "Engine":
                    result = measure(engine, case, random, **load)
                    engine.step()  # the one that ran ahead
                else:
                    prompts = random.integers(vocab, size=(case.batch_size, case.input_tokens))
                    result = asyncio.run(one_round(port, case, prompts.tolist(), load))
                rates.setdefault(f"{way} {name}", []).append(result["tokens_per_second"])
                step = f" ({result['token_ms_p50']:.2f} ms)" if way == "Engine" else ""
                print(
                    f"  {way} {name} {result['tokens_per_second']:,.0f}{step}", end="", flush=True
                )
        print()
    return {name: statistics.median(each[1:]) for name, each in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    for name, default in (("clients", 64), ("input", 128), ("output", 128), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    case = Case(options.clients, options.input, options.output)
    with tempfile.TemporaryDirectory() as folder:
        linked_engine(options.engine, Path(folder), gpu_fraction=0.7)
        pages = case.batch_size * (2 + (case.input_tokens + case.output_tokens) // PAGE)
        with server(folder) as process, Engine.load(folder, cache_pages=pages) as engine:
            engine.constraints.read_vocabulary()
            rates = compare(engine, port_of(process), case, options.rounds)
            for ours, base in [
                ("Engine schema", "Engine free"),
                ("server schema", "server free"),
                ("server free", "Engine free"),
                ("server schema", "Engine schema"),
            ]:
                if ours in rates:
                    ratio = f"{rates[ours]:,.0f} / {rates[base]:,.0f} tokens/s"
                    print(f"{ours} / {base}: {ratio} = {rates[ours] / rates[base]:.1%}", flush=True)


if __name__ == "__main__":
    main()
