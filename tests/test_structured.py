"""Structured output from an engine, checked by jsonschema and by Python's `re`."""

import json
import re

import jsonschema
import pytest
import tiny

from shardwright import Request, ShardwrightError
from shardwright.tokenization import grammars

SHORT = {"type": "string", "maxLength": 5}


def closed(**properties):
    required = [key for key in properties if not key.startswith("maybe")]
    fields = {"properties": properties, "required": required, "additionalProperties": False}
    return {"type": "object"} | fields


SCHEMAS = [
    closed(a=SHORT, maybe={"type": "boolean"}),
    closed(n={"type": "integer", "minimum": -7, "maximum": 120, "multipleOf": 3}),
    closed(**{'é "/\\': {"enum": ["a\nb", 1, None, {"x": []}]}}),
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    {"type": "string", "pattern": r"^[A-C]\d{2}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": 1}, SHORT], "items": False, "minItems": 2},
    {"anyOf": [SHORT, closed(k={"const": "v"}), {"type": "null"}]},
    {"oneOf": [closed(kind={"const": "a"}), closed(kind={"const": "b"}, x={"type": "boolean"})]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 99}]},
    closed(maybe_next={"$ref": "#"}),
    closed(p={"$ref": "#/$defs/P"}) | {"$defs": {"P": closed(x={"enum": [1, 2]})}},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 1},
    {},
]


def of_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


@pytest.fixture
def worded(shop):
    tiny.save("llama", shop.folder / "model", tokenizer=True, eos_token_id=0, num_hidden_layers=1)
    return shop


def test_a_thousand_seeded_answers_fit_their_schemas(worded, record_property):
    schemas = [SCHEMAS[seed % len(SCHEMAS)] for seed in range(1000)]
    with worded.engine("limits.max_batch_size=128") as engine:
        engine._replicas._max_in_flight = 2
        closers = {engine.tokenizer.encode(text)[0]: 3 for text in '"}]'}
        requests = [
            Request([5], 40, seed=seed, logit_bias=closers, response_format=of_schema(schema))
            for seed, schema in enumerate(schemas)
        ]
        answers = engine.generate(requests)
    assert {answer.finish_reason for answer in answers} <= {"stop", "length"}
    complete = [one for one in zip(answers, schemas, strict=True) if one[0].finish_reason == "stop"]
    for answer, schema in complete:
        checker = jsonschema.FormatChecker()
        jsonschema.Draft202012Validator(schema, format_checker=checker).validate(
            json.loads(answer.text)
        )
    record_property("complete", len(complete))
    assert len(complete) > 800
    assert len({answer.text for answer in answers}) > 300


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", []), ("llama", ["parallel.tp=2", "parallel.pp=2"]), ("qwen3.5", [])],
    ids=["one", "four", "recurrent"],
)
def test_masks_change_no_other_request_and_survive_preemption(shop, family, layout):
    tiny.save(family, shop.folder / "model", tokenizer=True, eos_token_id=0)
    pattern, choices = r"(é/\d){20}", ['a" | /.*/', "start: b\n", "<end>", "\\"]
    requests = [
        Request([7] * 50, 30, seed=1, ignore_eos=True),
        Request([8] * 50, 99, seed=2, response_format={"type": "regex", "regex": pattern}),
        *(
            Request([9], seed=seed, response_format={"type": "choice", "choice": choices})
            for seed in range(4)
        ),
    ]
    with shop.engine(*layout, "limits.max_seq_len=192", cache_pages=4) as engine:
        alone = [engine.generate(request).token_ids for request in requests]
        engine._replicas._max_in_flight = 2
        answers = [engine.submit(request) for request in requests]
        in_flight = set()
        while not all(answer.completion.finish_reason for answer in answers):
            engine.step()
            in_flight.add(answers[1].sequence.num_in_flight)
            if len(answers[1].completion.token_ids) == 9:
                engine._replicas.preempt(answers[1].sequence)
    assert [answer.completion.token_ids for answer in answers] == alone
    assert re.fullmatch(pattern, answers[1].completion.text)
    assert {answer.completion.text for answer in answers[2:]} <= set(choices)
    assert layout or 1 in in_flight, "its next step is queued before it has its mask"


def test_formats_that_are_refused(worded):
    deep = {}
    for _ in range(grammars.MAX_DEPTH):
        deep = {"items": deep}
    refusals = {
        "nested past 32": of_schema(deep),
        "100,000 bytes": of_schema({"enum": list(range(30_000))}),
        "uniqueItems": of_schema({"uniqueItems": True, "x-guidance": {"lenient": True}}),
        "cannot be held": of_schema({"$ref": "#/missing"}),
        "[Uu]nsatisfiable": of_schema({"type": "integer", "minimum": 2, "maximum": 1}),
        "unclosed": {"type": "regex", "regex": "(a"},
        "backslash": {"type": "regex", "regex": "a\\"},
        "no choices": {"type": "choice", "choice": []},
        "not valid": {"type": "yaml"},
    }
    with worded.engine() as engine:
        with pytest.raises(ShardwrightError, match="up to 1024 tokens"):
            engine.generate("The", logit_bias=dict.fromkeys(range(1025), 1))
        for message, format in refusals.items():
            with pytest.raises(ShardwrightError, match=message):
                engine.generate("The", response_format=format)
        assert engine.generate("The", response_format=of_schema(deep["items"])).token_ids
        assert engine.generate("The", response_format={"type": "json_object"}).text.startswith("{")
        text = {"type": "regex", "regex": "a+"}
        at_least = engine.generate("The", response_format=text, logit_bias={0: 100}, min_tokens=4)
        assert (at_least.text, at_least.finish_reason) == ("aaaa", "stop")
