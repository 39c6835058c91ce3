"""`shardwright serve` in real processes, through the real openai client."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest
import tiny
from harness import Workshop, play_in_process

from shardwright import Engine, Request
from shardwright.serving.access import Access
from shardwright.serving.errors import ApiError

# The client marks the completions endpoint so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "a-key-for-the-tests"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}
ENDLESS = {"prompt": [1, 2], "max_tokens": 130_000, "ignore_eos": True}
PROMPTS = [[n + 1, 7, n % 5 + 1] * (1 + n % 30) for n in range(200)]


class Server:
    def __init__(self, process, key):
        self.process, self.key = process, key
        line = process.stderr.readline()
        assert (address := re.search(r"at (http://127.0.0.1:(\d+)/v1)", line)), line
        self.port = int(address[2])
        self.options = {"base_url": address[1], "api_key": key or "none", "max_retries": 0}
        self.client = openai.OpenAI(**self.options, timeout=60)

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | headers
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def wait_for(self, condition):
        for _ in range(3000):
            if condition(health := self.ask("/health")[1]):
                return
            time.sleep(0.02)
        pytest.fail(f"The server stayed at {health}")

    def wait_until_empty(self):
        self.wait_for(lambda now: (now["requests"], now["free_pages"]) == (0, now["pages"]))

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def last_words(self):
        return self.process.communicate(timeout=60)[1]


def serve_command(engine, *flags):
    return [sys.executable, "-P", "-m", "shardwright", "serve", str(engine), *flags]


@contextlib.contextmanager
def serving(engine, *flags, key=None, log=subprocess.DEVNULL):
    environment = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
    environment |= {"OMP_NUM_THREADS": "1"} | ({"SHARDWRIGHT_API_KEY": key} if key else {})
    command = serve_command(engine, "--port", "0", *flags)
    with subprocess.Popen(
        command, env=environment, stdout=log, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Server(process, key)
        finally:
            process.terminate()


def assert_gone(family):
    _, left = psutil.wait_procs(family, timeout=5)
    assert [member for member in left if member.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A tp=2 engine, a tp=1 engine with no tokenizer, and what the former answers offline."""
    shop = Workshop(folder := tmp_path_factory.mktemp("serving"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        play_in_process(patch)
        tiny.save("llama", folder / "model", tokenizer=True)
        (folder / "model/chat_template.jinja").write_text(TEMPLATE)
        tiny.save("llama", folder / "ids")
        long = "limits.max_seq_len=131072"
        shop.build("model.source=ids", "output=bare", "limits.max_batch_size=2", long)
        with Engine.load(shop.build("parallel.tp=2", "limits.max_batch_size=32").engine) as engine:
            chat = Request(engine.chat_prompt(MESSAGES))
            text, chat, *many = engine.generate(
                ["The river é", chat, *PROMPTS], temperature=0, max_tokens=12
            )
    return {"folder": folder, "text": text, "chat": chat, "many": many}


def test_two_ranks_behind_the_openai_client(built):
    """One server for all of these, since its start is most of their time."""
    with serving(built["folder"] / "engine", key=KEY) as server:
        check_completions(server.client, built["text"])
        check_chat(server.client, built["chat"])
        check_the_key(server)
        check_bad_requests(server)
        check_long_prompts_at_once(server)
        check_a_crowd(server, built["many"])
        family = server.family()
        ranks = [member for member in family if not member.children()]
        assert len(ranks) == 2
        ranks[1].kill()  # while it is idle
        assert re.fullmatch(r"error: .*ank.* of the engine was killed.*\n", server.last_words())
        assert server.process.returncode == 1
        assert_gone(family)


def check_completions(client, expected):
    assert [model.id for model in client.models.list()] == ["model"]
    assert client.models.retrieve("model").max_model_len == 512
    create = client.completions.create
    whole = create(prompt="The river é", logprobs=0, **GREEDY)
    (choice,) = whole.choices
    assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert whole.usage.completion_tokens == len(choice.logprobs.tokens) == len(expected.token_ids)

    usage = {"include_usage": True}
    *chunks, last = create(prompt="The river é", stream=True, stream_options=usage, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks].count(None) == len(chunks) - 1
    assert (last.choices, last.usage) == ([], whole.usage)

    stop = re.search(r"(?<=..)\w", expected.text)[0]
    stopped = create(prompt="The river é", stop=stop, echo=True, **GREEDY).choices[0]
    assert stopped.text == "The river é" + expected.text.partition(stop)[0]
    assert stopped.finish_reason == "stop"

    regex = {"structured_outputs": {"regex": "[0-9]{3}-[ab]{2}"}}
    for choice in create(model="any", prompt="The river", n=3, extra_body=regex).choices:
        assert re.fullmatch(r"\d{3}-[ab]{2}", choice.text)

    def sample():
        answer = create(model="any", prompt=["One", "Two"], n=2, seed=5, max_tokens=8)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        return [tuple(choice.token_ids) for choice in answer.choices]

    assert len(set(drawn := sample())) == 4
    assert sample() == drawn


def check_chat(client, expected):
    whole = client.chat.completions.create(messages=MESSAGES, logprobs=True, **GREEDY).choices[0]
    assert (whole.message.role, whole.message.content) == ("assistant", expected.text)
    logprobs = [entry.logprob for entry in whole.logprobs.content]
    assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    newer = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Héllo"}]},
    ]
    settings = {"model": "any", "temperature": 0, "max_completion_tokens": 12}
    with client.chat.completions.stream(messages=newer, **settings) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(deltas) == expected.text


def check_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    for header in ("", KEY, f"Basic {KEY}", "Bearer é"):
        assert server.ask("/v1/completions", {"prompt": "a"}, Authorization=header)[0] == 401
    assert server.ask("/health", Authorization="")[0] == 200


def check_bad_requests(server):
    chat, image = "/v1/chat/completions", {"type": "image_url"}
    cases = [
        (b"{", "JSON cannot be read"),
        (b"[" * 100_000, "JSON cannot be read"),
        (b'{"prompt": "\\ud800"}', "JSON cannot be read"),
        ({}, "missing required field `prompt`"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [1, "a"]}, "prompt is text"),
        ({"prompt": [1] * 512}, "holds 512"),
        ({"prompt": "long " * 5000}, "holds 512"),
        ({"prompt": [2**70], "echo": True}, "outside the vocabulary"),
        ({"prompt": "a", "max_token": 1}, "Did you mean 'max_tokens'?"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens must be at least 1"),
        ({"prompt": "a", "temperature": "hot"}, "temperature"),
        ({"prompt": "a", "best_of": 2}, "does not support best_of"),
        ({"prompt": "a", "logit_bias": {"1": 500}}, "from -100 to 100"),
        ({"prompt": "a", "logit_bias": {"99999": 5}}, "outside the vocabulary"),
        ({"prompt": "a", "logprobs": 21}, "<= 20"),
        ({"prompt": "a", "grammar": "start: /a/"}, "Unknown field"),
        ({"prompt": "a", "n": 10**9}, "1024 at most"),
        ({"prompt": "a", "stop": "b" * 257}, "256 characters"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "contents": "a"}]}, "Did you mean 'content'?"),
        ({"prompt": "long " * 200_000}, "more than 512"),
        ({"messages": [{"role": "user", "content": [image]}]}, "image_url"),
    ]
    for body, message in cases:
        path = chat if isinstance(body, dict) and "messages" in body else "/v1/completions"
        status, answer = server.ask(path, body)
        assert status == 400, body
        assert message in answer["error"]["message"]
    assert server.ask("/v1/completions", {"prompt": "a" * (2 << 20)})[0] == 413
    assert server.ask("/v1/embeddings", {})[1]["error"]["message"].startswith("Not Found")
    unasked = {"prompt": "a", "logit_bias": {}, "best_of": 1, "user": "me", "stop": None}
    assert server.ask("/v1/completions", unasked)[0] == 200
    large = {"prompt": "a", "max_tokens": 10**30, "seed": -(10**30), "n": 2.0, "stop": list("et ")}
    assert server.ask("/v1/completions", large)[0] == 200


def check_long_prompts_at_once(server):
    """Tokenizing one of them whole would take over 100 MB."""
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    clients = [server.send("/v1/completions", {"prompt": "long " * 200_000}) for _ in range(12)]
    assert [client.getresponse().status for client in clients] == [400] * 12
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    assert 1024 * int(peak) - before < 80e6


def check_a_crowd(server, expected):
    """Of 200 clients at once, every fourth leaves early. The rest get their own answers."""

    async def visit(client, number):
        create, settings = client.completions.create, GREEDY | {"prompt": PROMPTS[number]}
        if number % 4 == 0:
            long = {"max_tokens": 400, "extra_body": {"ignore_eos": True}}
            async with await create(stream=True, **settings | long) as stream:
                return None if number % 8 else await anext(stream)
        if number % 4 == 1:
            return (await create(**settings)).choices[0].token_ids
        stream = await create(stream=True, **settings)
        return [token async for chunk in stream for token in chunk.choices[0].token_ids]

    async def crowd():
        async with openai.AsyncOpenAI(**server.options, timeout=120) as client:
            return await asyncio.gather(*(visit(client, number) for number in range(200)))

    answers, stayed = asyncio.run(crowd()), [number for number in range(200) if number % 4]
    assert [answers[n] for n in stayed] == [expected[n].token_ids for n in stayed]
    server.wait_until_empty()


def test_a_full_queue_leaving_clients_and_a_clean_stop(built):
    with serving(built["folder"] / "bare", "--max-queue", "1", "--model-name", "a/b") as server:
        assert server.client.models.retrieve("a/b").id == "a/b"
        assert (
            "no tokenizer" in server.ask("/v1/completions", {"prompt": "a"})[1]["error"]["message"]
        )
        assert server.ask("/v1/models", Origin="https://example.com")[0] == 403
        assert server.ask("/v1/completions", {"prompt": [1], "n": 4})[0] == 400

        streams = (False, True, False)
        clients = [server.send("/v1/completions", ENDLESS | {"stream": s}) for s in streams]
        server.wait_for(lambda now: now["requests"] == 3 and now["free_pages"] < now["pages"])
        with pytest.raises(openai.RateLimitError) as refusal:
            server.client.completions.create(model="any", prompt=[1])
        assert refusal.value.response.headers["Retry-After"] == "1"
        for client in clients:
            client.close()
        server.wait_until_empty()

        family, settings = server.family(), {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(model="any", prompt=[1], stream=True, **settings)
        server.process.send_signal(signal.SIGTERM)
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 100
        assert (server.last_words(), server.process.returncode) == ("", 0)
        assert_gone(family)


def test_open_requests_hear_that_the_engine_died(built):
    with serving(built["folder"] / "bare") as server:
        waiting = server.send("/v1/completions", ENDLESS)
        stream = server.client.completions.create(
            model="any", prompt=[1], stream=True, extra_body=ENDLESS
        )
        server.wait_for(lambda now: now["requests"] == 2)
        server.family()[0].kill()
        with pytest.raises(openai.APIError, match="was killed"):
            list(stream)
        assert waiting.getresponse().status == 503
        assert server.last_words().startswith("error: The engine's process was killed")
        assert server.process.returncode == 1


def test_what_keeps_it_from_starting(built):
    def refusal(engine, *flags, **variables):
        command = serve_command(built["folder"] / engine, *flags)
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, timeout=60
        )
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
        return done.stderr

    assert "not an engine" in refusal("model")
    assert "is empty" in refusal("bare", SHARDWRIGHT_API_KEY="")
    assert "cannot be used" in refusal(
        "bare", "--port", "0", "--device", "cuda", CUDA_VISIBLE_DEVICES=""
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in refusal("bare", "--port", str(taken.getsockname()[1]))


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"host": "127.0.0.1:8000"}, True),
        ({"host": "[::1]:8000", "origin": "http://localhost:3000"}, True),
        ({"host": "localhost.example.com:8000"}, False),
        ({"host": "localhost:8000", "origin": "null"}, False),
        ({"host": "[oops"}, False),
    ],
)
def test_web_pages_cannot_use_a_local_server_that_has_no_key(headers, allowed):
    with contextlib.nullcontext() if allowed else pytest.raises(ApiError, match="localhost"):
        Access(None, loopback=True).check(headers)
