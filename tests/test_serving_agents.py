"""Tools, reasoning, structured output, scoring and metrics, through the real openai client.

The model's weights are random, so `logit_bias` steers it where a grammar leaves it free.
"""

import json
import signal
from typing import Literal

import openai
import pydantic
import pytest
import tiny
import tokenizers
import torch
from harness import Workshop, play_in_process
from llguidance import LLTokenizer
from prometheus_client.parser import text_string_to_metric_families
from test_serving import serving

from shardwright import Engine
from shardwright.validation.samples import DEFAULT_TEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MARKERS = ["<end>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
END, THINK, THOUGHT, CALL, _ = map(str, range(len(MARKERS)))
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{{ reasoning_effort }}
{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}\
{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %};\
{% endfor %}{% if add_generation_prompt %}<think>{{ '' if enable_thinking else '</think>' }}\
{% endif %}"""
SECRET = "Héllo, Ada"
ASK = {"model": "any", "messages": [{"role": "user", "content": SECRET}], "seed": 1}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)


WEATHER = openai.pydantic_function_tool(Weather)
TOOLS = [WEATHER, {"type": "function", "function": {"name": "now"}}]
NAMED = {"type": "function", "function": {"name": "Weather"}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    shop = Workshop(folder := tmp_path_factory.mktemp("agents"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        play_in_process(patch)
        model = tiny.save("llama", folder / "model", num_hidden_layers=1)
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train([str(DEFAULT_TEXT)], tiny.VOCAB, special_tokens=MARKERS, show_progress=False)
        trained.save(str(folder / "model/tokenizer.json"))
        (folder / "model/chat_template.jinja").write_text(TEMPLATE)
        engine = shop.build("limits.max_batch_size=4").engine
    with (
        (folder / "log").open("w") as log,
        serving(engine, "--stall-timeout", "3", log=log) as server,
    ):
        server.model, server.folder, server.tokenizer = model, folder, trained
        yield server


def prompt_of(server, **body):
    tokens = server.ask("/tokenize", body)[1]["tokens"]
    return server.ask("/detokenize", {"tokens": tokens})[1]["prompt"]


def test_everything_on_one_server(served):
    """One test, so that parallel workers do not each start a server."""
    for check in (structure, tools, responses, scores, refusals, python, operations):
        check(served)


def structure(server):
    chat = server.client.chat.completions
    message = chat.parse(response_format=Weather, **ASK).choices[0].message
    assert isinstance(message.parsed, Weather)
    assert "reasoning" not in message.model_extra

    thinking = ASK | {"reasoning_effort": "low", "logit_bias": {THOUGHT: 3.5}}
    whole = chat.parse(response_format=Weather, **thinking).choices[0].message
    assert whole.parsed and whole.reasoning and whole.reasoning == whole.reasoning_content
    with chat.stream(response_format=Weather, **thinking) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (streamed.reasoning, streamed.parsed) == (whole.reasoning, whole.parsed)

    as_object = chat.create(response_format={"type": "json_object"}, max_tokens=3, **ASK)
    assert as_object.choices[0].message.content.startswith("{")
    picks = chat.create(n=9, extra_body={"structured_outputs": {"choice": ["yes", "no"]}}, **ASK)
    assert {choice.message.content for choice in picks.choices} == {"yes", "no"}

    ends = {"logit_bias": {END: 100}, "store": True, "prompt_cache_retention": "24h"}
    longer = {"min_tokens": 4, "min_p": 0.1, "stop_token_ids": [9]}
    assert chat.create(extra_body=longer, **ends, **ASK).usage.completion_tokens == 5
    going_on = {"messages": ASK["messages"], "continue_final_message": True}
    assert prompt_of(server, **going_on).endswith(f"user: {SECRET}")


def tools(server):
    chat = server.client.chat.completions
    choice = chat.create(tools=TOOLS, tool_choice=NAMED, **ASK).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "Weather" and Weather.model_validate_json(call.function.arguments)

    many = ASK | {"tools": TOOLS, "tool_choice": "required", "logit_bias": {END: -1}, "n": 4}
    whole = [choice.message.tool_calls for choice in chat.create(**many).choices]
    assert max(map(len, whole)) > 1
    assert {one.function.name for calls in whole for one in calls} == {"Weather", "now"}
    streamed = [[], [], [], []]
    for chunk in chat.create(stream=True, **many):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.tool_calls or []
    for ours, theirs in zip(streamed, whole, strict=True):
        assert [one.index for one in ours] == list(range(len(theirs)))
        assert [vars(one.function) for one in ours] == [vars(one.function) for one in theirs]
    single = chat.create(parallel_tool_calls=False, **many).choices
    assert [len(choice.message.tool_calls) for choice in single] == [1] * 4
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    allowed = chat.create(**many | {"tool_choice": only}).choices
    assert {one.function.name for each in allowed for one in each.message.tool_calls} == {"now"}

    eager = ASK | {"tools": TOOLS, "logit_bias": {CALL: 100, END: 90}}
    assert chat.create(**eager).choices[0].finish_reason == "tool_calls"
    assert chat.create(tool_choice="none", max_tokens=5, **eager).choices[0].message.content == ""

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    history = [*ASK["messages"], choice.message.model_dump(), result]
    written = json.dumps(json.loads(call.function.arguments), ensure_ascii=False)
    assert prompt_of(server, messages=history, tools=TOOLS, reasoning_effort="low") == (
        f'Weather now low\nuser: {SECRET};assistant: <tool_call>{{"name": "Weather", '
        f'"arguments": {written}}}</tool_call>;tool: Rain;<think>'
    )
    history[1] = choice.message
    assert chat.create(model="any", messages=history, tools=TOOLS, max_tokens=1).choices


def responses(server):
    # This client refuses an answer or an event that lacks a field of OpenAI's.
    api = openai.OpenAI(**server.options, _strict_response_validation=True).responses
    ask = {"model": "any", "input": SECRET, "extra_body": {"seed": 1}}
    short = api.create(max_output_tokens=9, top_logprobs=2, **ask)
    chat = server.client.chat.completions.create(max_tokens=9, **ASK)
    assert short.output_text == chat.choices[0].message.content
    assert (short.status, short.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [len(one.top_logprobs) for one in short.output[0].content[0].logprobs] == [2] * 9
    assert isinstance(api.parse(text_format=Weather, **ask).output_parsed, Weather)

    ask["extra_body"]["logit_bias"] = {THOUGHT: 3.5}
    calling = ask | {
        "tools": [{"type": "function", **WEATHER["function"]}],
        "tool_choice": {"type": "function", "name": "Weather"},
        "reasoning": {"effort": "low"},
    }
    with api.stream(**calling) as stream:
        events, response = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, call = response.output
    assert Weather.model_validate_json(call.arguments)
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    def joined(events, kind):
        return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")

    assert joined(events, "reasoning_text") == thought.content[0].text
    assert joined(events, "function_call_arguments") == call.arguments
    with api.stream(text_format=Weather, **ask) as stream:
        assert Weather.model_validate_json(joined(list(stream), "output_text"))

    thought, call = api.create(**calling).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    items = [*ASK["messages"], thought, call, result]
    again = api.create(model="any", instructions="Be brief.", input=items, max_output_tokens=1)
    calls = [{"function": {"name": "Weather", "arguments": call.arguments}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        *ASK["messages"],
        {"role": "assistant", "reasoning": thought.content[0].text, "tool_calls": calls},
        {"role": "tool", "content": "Rain"},
    ]
    assert again.usage.input_tokens == server.ask("/tokenize", {"messages": messages})[1]["count"]


def scores(server):
    text = "The river é 山" * 6
    tokens = server.tokenizer.encode(text).ids
    wanted = server.model(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)
    create = server.client.completions.create
    (choice,) = create(model="any", prompt=text, echo=True, logprobs=1, max_tokens=0).choices
    first, *logprobs = choice.logprobs.token_logprobs
    assert (choice.text, first, choice.logprobs.top_logprobs[0]) == (text, None, None)
    assert logprobs == pytest.approx(wanted[range(len(logprobs)), tokens[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
    assert best == pytest.approx(wanted[:-1].max(-1).values.tolist(), abs=1e-3)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:\\x") or text.startswith(token, offset)
    more = {"model": "any", "prompt": tokens, "echo": True, "logprobs": 2, "seed": 0}
    streamed = [chunk.choices[0].logprobs.tokens for chunk in create(stream=True, **more)]
    assert [token for part in streamed for token in part] == create(**more).choices[
        0
    ].logprobs.tokens
    assert create(model="any", prompt=tokens).usage.prompt_tokens_details.cached_tokens == 64

    vocabulary = LLTokenizer(server.tokenizer.to_str(), eos_token=0)
    settings = {"logprobs": True, "top_logprobs": 3, "max_tokens": 60, "logit_bias": {END: -100}}
    (choice,) = server.client.chat.completions.create(**settings, **ASK).choices
    entries = choice.logprobs.content
    assert [bytes(entry.bytes) for entry in entries] == [
        vocabulary.decode_bytes([token]) for token in choice.token_ids
    ]
    assert any(entry.token.startswith("bytes:") for entry in entries)
    assert all(len(entry.top_logprobs) == 3 for entry in entries)


def refusals(server):
    impossible = {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}
    chat, broken = "/v1/chat/completions", {"function": {"name": "a", "arguments": "{"}}
    cases = [
        (chat, ASK | {"response_format": impossible, "stream": True}, "uniqueItems"),
        (chat, ASK | {"structured_outputs": {"grammar": "a"}}, "unknown field"),
        (chat, ASK | {"tools": [{"type": "function"}]}, "tools[0]"),
        (chat, ASK | {"top_logprobs": 2}, "needs logprobs"),
        (chat, {"messages": [{"role": "assistant", "tool_calls": [broken]}]}, "earlier call"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "stores nothing"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "web_search"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ]
    for path, body, message in cases:
        status, answer = server.ask(path, body)
        assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), body
        assert message in answer["error"]["message"]


def python(server):
    settings = {"tools": TOOLS, "tool_choice": NAMED, "reasoning_effort": "low", "seed": 1}
    asked = ASK | settings | {"logit_bias": {THOUGHT: 3.5}}
    message = server.client.chat.completions.create(**asked).choices[0].message
    with Engine.load(server.folder / "engine") as engine:
        reply = engine.chat(ASK["messages"], logit_bias={int(THOUGHT): 3.5}, **settings)
    assert reply.reasoning == message.reasoning
    assert reply.tool_calls[0].arguments == message.tool_calls[0].function.arguments


def operations(server):
    def metrics():
        text = server.send("/metrics").getresponse().read().decode()
        samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
        return {one.name + one.labels.get("finished_reason", ""): one.value for one in samples}

    server.wait_until_empty()
    body = {"prompt": [7] * 70, "max_tokens": 5, "ignore_eos": True, "n": 2}
    server.ask("/v1/completions", body)
    before = metrics()
    reply = server.ask("/v1/completions", body)[1]
    after = metrics()
    expected = {
        "prompt_tokens_total": 140,
        "generation_tokens_total": 10,
        "request_success_totallength": 2,
        "request_success_totalstop": 0,
        "prefix_cache_hits_total": 128,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "request_generation_tokens_sum": 10,
        "num_requests_running": 0,
    }
    assert {name: after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in expected} == expected

    (engine,) = server.family()
    engine.send_signal(signal.SIGSTOP)
    try:
        server.wait_for(lambda now: "no progress" in now.get("error", {}).get("message", ""))
    finally:
        engine.send_signal(signal.SIGCONT)
    server.wait_for(lambda now: now.get("status") == "ok")

    server.ask("/Ada", {})
    server.process.terminate()
    assert server.last_words() == ""
    log = (server.folder / "log").read_text()
    lines = list(map(json.loads, log.splitlines()))
    (line,) = (line for line in lines if line.get("id") == reply["id"])
    assert (line["status"], line["prompt_tokens"], line["completion_tokens"]) == (200, 70, 10)
    assert (lines[-1]["route"], lines[-1]["status"]) == ("other", 404)
    assert "Ada" not in log
