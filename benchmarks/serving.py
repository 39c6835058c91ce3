"""Tokens per second through `shardwright serve`, beside the same load offline through Engine.

python benchmarks/serving.py ENGINE [--clients 64] [--input 128] [--output 128] [--rounds 5]

In a round, all clients connect at once and each streams one answer to a random prompt. The
clients are this process, and they parse nothing until the clock has stopped.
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
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from shardwright import Engine
from shardwright.engines.folder import read_manifest
from shardwright.runtime.benchmark import Case, measure

WARM_UP_ROUNDS = 2


def offline(folder, case, rounds):
    random = np.random.default_rng(0)
    with Engine.load(folder) as engine:
        return [measure(engine, case, random) for _ in range(rounds)]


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


def http_request(prompt, case):
    settings = {"max_tokens": case.output_tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps({"prompt": prompt, "stream": True, **settings})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


async def one_round(port, case, prompts):
    loop = asyncio.get_running_loop()
    clients = [Client(http_request(prompt, case)) for prompt in prompts]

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
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if address := re.search(r":(\d+)/v1$", line):
                    yield int(address[1])
                    return
            sys.exit("The server did not start.")
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


def served(folder, case, rounds):
    vocab, random = read_manifest(Path(folder)).spec.vocab, np.random.default_rng(0)
    prompts = random.integers(vocab, size=(rounds, case.batch_size, case.input_tokens)).tolist()
    with server(folder) as port:
        return [asyncio.run(one_round(port, case, batch)) for batch in prompts]


def summarise(name, results):
    rates = [result["tokens_per_second"] for result in results[WARM_UP_ROUNDS:]]
    wait = statistics.median(result["first_token_ms"] for result in results[WARM_UP_ROUNDS:])
    rate, each = statistics.median(rates), ", ".join(f"{rate:,.0f}" for rate in rates)
    print(f"{name:8}{rate:10,.0f} tokens/s, first token in {wait:,.0f} ms  ({each})", flush=True)
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    for name, default in (("clients", 64), ("input", 128), ("output", 128), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    case = Case(options.clients, options.input, options.output)
    load = options.engine, case, WARM_UP_ROUNDS + options.rounds
    with ProcessPoolExecutor(1) as pool:  # its end gives all of the GPU's memory back
        alone = summarise("offline", pool.submit(offline, *load).result())
    print(f"ratio   {summarise('served', served(*load)) / alone:10.1%}")


if __name__ == "__main__":
    main()
