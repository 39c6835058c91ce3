"""Each family's tool calls and reasoning: parsed, constrained, and written into a history."""

# ruff: noqa: RUF001

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import tokenizers

from shardwright import Request, ShardwrightError
from shardwright.models.families.call_formats import CALL_FORMATS, REASONING_FORMATS
from shardwright.runtime.chat import Chat, Reply
from shardwright.runtime.constraints import Constraints
from shardwright.runtime.prompts import Prompts
from shardwright.tokenization import grammars
from shardwright.tokenization.reply_grammar import reply_grammar
from shardwright.tokenization.reply_parser import ReplyFormat
from shardwright.tokenization.spec import TokenizerSpec
from shardwright.tokenization.tokenizer import Tokenizer
from shardwright.tokenization.tool_prompts import tool_template
from shardwright.tokenization.tools import read_tools

SEARCH = {
    "type": "object",
    "properties": {
        "query": {"type": "string"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "limit": {"type": "integer", "minimum": 1, "maximum": 50},
        "filter": {"$ref": "#/$defs/Filter"},
        "order": {"type": "string", "enum": ["new", "old"]},
        'odd "key" | /.*/': {"type": "string", "pattern": "^[a-c]{2}$"},
    },
    "required": ["query", "limit"],
    "$defs": {
        "Filter": {
            "type": "object",
            "properties": {"tags": {"type": "array", "maxItems": 3}},
            "additionalProperties": False,
        }
    },
}
LISTED = [
    {"type": "function", "function": {"name": "search", "parameters": SEARCH}},
    {"type": "function", "function": {"name": "search-time"}},
]
TOOLS = read_tools(LISTED)
QUERY = 'say "é" {a: [1]},\n  <b>'
ARGUMENTS = {"query": QUERY, "zip": "12345", "limit": 2, "filter": {"tags": [True, None, "s"]}}
CALLS = [("search", ARGUMENTS), ("search-time", {})]
JSON, FILTER = json.dumps(ARGUMENTS, ensure_ascii=False), json.dumps(ARGUMENTS["filter"])
OBJECTS = f'{{"name": "search", "arguments": {JSON}}}', '{"name": "search-time", "arguments": {}}'
VALUES = {"query": QUERY, "zip": "12345", "limit": "2", "filter": FILTER}
THINK, MISTRAL_THINK, GEMMA_THINK, ANALYSIS = (
    REASONING_FORMATS[sign]
    for sign in ("</think>", "[/THINK]", "<channel|>", "<|channel|>analysis")
)


def each(form):
    return "".join(form.format(key, value) for key, value in VALUES.items())


# What each family's chat template writes for the reasoning "Hm.", the text "Wait." and CALLS.
PUBLISHED = {
    "hermes": "<think>\nHm.\n</think>\n\nWait.\n"
    f"<tool_call>\n{OBJECTS[0]}\n</tool_call>\n<tool_call>\n{OBJECTS[1]}\n</tool_call>",
    "qwen-xml": "<think>\nHm.\n</think>\n\nWait.\n\n<tool_call>\n<function=search>\n"
    + each("<parameter={}>\n{}\n</parameter>\n")
    + "</function>\n</tool_call>\n<tool_call>\n<function=search-time>\n</function>\n</tool_call>",
    "glm-4.5": "\n<think>Hm.</think>\nWait.\n<tool_call>search\n"
    + each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
    + "</tool_call>\n<tool_call>search-time\n</tool_call>",
    "glm-4.7": "<think>Hm.</think>Wait.<tool_call>search"
    + each("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
    + "</tool_call><tool_call>search-time</tool_call>",
    "gemma-4": "<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:search{filter:{tags:[true,"
    f'null,<|"|>s<|"|>]}},limit:2,query:<|"|>{QUERY}<|"|>,zip:<|"|>12345<|"|>}}<tool_call|>'
    "<|tool_call>call:search-time{}<tool_call|>",
    "kimi": "<think>Hm.</think>Wait.<|tool_calls_section_begin|><|tool_call_begin|>"
    f"functions.search:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_call_begin|>"
    "functions.search-time:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "deepseek-v3": "<think>\nHm.\n</think>\n\nWait."
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function"
    f"<｜tool▁sep｜>search\n```json\n{JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function"
    "<｜tool▁sep｜>search-time\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3.1": "<think>Hm.</think>Wait.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>search"
    f"<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜><｜tool▁call▁begin｜>search-time<｜tool▁sep｜>{{}}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "mistral": f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]search[ARGS]{JSON}"
    "[TOOL_CALLS]search-time[CALL_ID]abcdefgh1[ARGS]{}",
    "mistral-list": f'Wait.[TOOL_CALLS] [{OBJECTS[0][:-1]}, "id": "abcdefgh0"}}, {OBJECTS[1]}]',
    "granite-3": f"Wait.<|tool_call|>[{OBJECTS[0]}, {OBJECTS[1]}]",
    "llama-3": f'<|python_tag|>{{"name": "search", "parameters": {JSON}}}; '
    '{"type": "function", "name": "search-time", "parameters": {}}',
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
    "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.search "
    f"<|constrain|>json<|message|>{JSON}<|call|><|start|>assistant to=functions.search-time"
    "<|channel|>commentary json<|message|>{}",
}


def format_of(name, **changes):
    reasoning = {"gemma-4": GEMMA_THINK, "mistral": MISTRAL_THINK, "harmony": ANALYSIS}
    format = ReplyFormat(
        calls=CALL_FORMATS[name], reasoning=reasoning.get(name, THINK), tools=TOOLS
    )
    return replace(format, **changes)


def parse(format, *chunks):
    parser = format.parser()
    parts = [part for chunk in chunks for part in parser.feed(chunk)]
    reply = Reply.of(parts + parser.feed("", final=True))
    calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls


def parse_however_cut(format, text):
    whole = parse(format, text)
    assert parse(format, *text) == whole, text
    for cut in range(len(text)):
        assert parse(format, text[:cut], text[cut:]) == whole, (text, cut)
    return whole


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_published_text_parses_alike_wherever_it_is_cut(name):
    text, format = PUBLISHED[name], format_of(name)
    expected = ("Hm." if "Hm." in text else "", "Wait." if "Wait." in text else "", CALLS)
    assert parse_however_cut(format, text) == expected
    assert parse(replace(format, parallel=False), text)[2] == CALLS[:1]
    draw = random.Random(0)
    for end in range(0, len(text), 3):  # a reply that ends early has no call with missing arguments
        assert parse(format, text[:end])[2] in ([], CALLS[:1], CALLS)
        damaged = text[:end] + text[end + draw.randrange(1, 12) :]
        cut = draw.randrange(len(text))
        assert parse(format, damaged) == parse(format, damaged[:cut], damaged[cut:]), damaged


def test_what_is_no_call_stays_text():
    hermes, llama = format_of("hermes"), format_of("llama-3")
    for format, text in [
        (hermes, "  a <tool b \n"),
        (hermes, '<tool_call>\n{"name": "search", "arguments": {"query": "a'),
        (hermes, '<tool_call>{"name": "search", "arguments": {"limit": NaN}}</tool_call>'),
        (hermes, "It writes <think> and </think>."),
        (replace(hermes, tools={}), PUBLISHED["hermes"].partition("Wait.")[2]),
        (replace(hermes, calls_first=True), f'"<tool_call>{OBJECTS[1]}</tool_call>"'),
        (llama, '{"name": "Ada", "parameters": {}}'),
    ]:
        assert parse_however_cut(format, text) == ("", text, [])
    begun = replace(hermes, thinking="begun")
    assert parse_however_cut(begun, "\na <tool_call>\n</think>\n\nb ") == (
        "a <tool_call>",
        "b ",
        [],
    )
    assert parse_however_cut(llama, ' {"name": "search-time", "parameters": {}}')[2] == CALLS[1:]
    final = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
    assert parse_however_cut(format_of("harmony"), final) == ("a", "b", [])


def byte_prompts(markers=(), template=""):
    """A vocabulary of an end, the markers and the bytes."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([], special_tokens=["<end>", *sorted(markers)], show_progress=False)
    spec = TokenizerSpec(source="a", end_ids=(0,), chat_templates={"default": template})
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    return Prompts(Tokenizer(backend, spec), spec, backend.get_vocab_size(), 4096)


def walk(constraints, prompts, grammar, draw, phrases):
    """A random text of the grammar. It tries whole markers too, so that free text ends."""
    tokenizer = prompts.tokenizer
    constraint, tokens = constraints.start(Request([1], grammar=grammar)), []
    mask = constraint.first_mask
    while len(tokens) < 3000:
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        ids = tokenizer.encode(draw.choice(phrases))
        if not (draw.random() < 0.8 and constraint.matcher.validate_tokens(ids) == len(ids)):
            ids = [int(draw.choice(allowed))]
        for token in ids:
            tokens += [token] * (token != 0)
            if constraint.accept(token):
                return tokenizer.decode(tokens, skip_special_tokens=False)
        (mask,) = constraints.masks([constraint])
    return None


@pytest.mark.parametrize(
    ("name", "as_tokens"),
    [*((name, True) for name in CALL_FORMATS), ("hermes", False), ("glm-4.5", False)],
)
def test_whatever_a_forced_call_may_write_parses_and_fits_the_schema(name, as_tokens):
    format, draw = format_of(name), random.Random(0)
    not_tokens = {"</parameter>", "</function>"}
    prompts = byte_prompts(format.markers - not_tokens if as_tokens else ())
    constraints, ids = Constraints(prompts), prompts.tokenizer.added_ids
    grammar = reply_grammar(format, ids, None, must_call=True)
    grammars.check(grammar)
    close = [
        format.reasoning.close,
        *(vars(format.calls.tags).values() if format.calls.tags else ()),
    ]
    phrases = [*filter(None, close), '"', "}", "]", "<end>", " ", "1"]
    texts = list(
        filter(None, (walk(constraints, prompts, grammar, draw, phrases) for _ in range(12)))
    )
    assert len(texts) > 6
    for text in texts:
        _, content, calls = parse(format, text)
        assert calls and not content, text
        for tool, arguments in calls:
            jsonschema.validate(arguments, TOOLS[tool].schema)

    free = reply_grammar(format, ids, None, must_call=False, holds_calls=True)
    for text, fits in [
        (format.calls.answer_open + "Hello.", True),
        (texts[0], True),
        (texts[0].replace("search", "march"), False),
    ]:
        tokens = [*prompts.tokenizer.encode(text), 0]
        matcher = constraints.start(Request([1], grammar=free)).matcher
        assert (matcher.validate_tokens(tokens) == len(tokens)) == fits, text


HISTORY = [
    {"role": "user", "content": "Go"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "x-1", "function": {"name": "search", "arguments": '{"limit":2}'}}],
    },
    {"role": "tool", "tool_call_id": "x-1", "content": "found"},
]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (
            "[TOOL_CALLS]{{ c.id }} {{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
            'assistant:[TOOL_CALLS]call00000 search[ARGS]{"limit": 2};tool:call00000found;',
        ),
        (
            "<｜tool▁calls▁begin｜>{{ c.function.name + c.function.arguments }}",
            'assistant:<｜tool▁calls▁begin｜>search{"limit": 2};tool:x-1found;',
        ),
        (
            "{# <|tool_call|> #}",
            'assistant:<|tool_call|>[{"name": "search", "arguments": {"limit": 2}}];tool:x-1found;',
        ),
        (
            "",
            'assistant:<tool_call>\n{"name": "search", "arguments": {"limit": 2}}\n</tool_call>;'
            "user:<tool_response>\nfound\n</tool_response>;",
        ),
    ],
    ids=["objects and ids", "strings", "no calls", "no format"],
)
def test_a_template_gets_the_history_in_a_form_that_it_writes(calls, expected):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.tool_call_id }}{{ m.content }}"
        f"{{% for c in m.tool_calls %}}{calls}{{% endfor %}};{{% endfor %}}"
    )
    text, _ = Chat(HISTORY, tools=LISTED).render(byte_prompts(template=template))
    assert text.endswith("Go;" + expected)
    assert '"name": "search-time"' in text
    listing = byte_prompts(
        template="{{ tools | map(attribute='function.name') | join }}" + template
    )
    assert Chat(HISTORY, tools=LISTED).render(listing)[0] == "searchsearch-timeuser:Go;" + expected


def test_template_switches_and_refusals():
    prompts = byte_prompts(
        template="{{ messages[-1].content }}|{{ reasoning_effort }}{# </think> #}"
        "{% if add_generation_prompt %}<think>"
        "{{ '' if enable_thinking else '</think>' }}{% endif %}"
    )

    def render(content="{{ 6 * 7 }}", **fields):
        text, format = Chat([{"role": "user", "content": content}], **fields).render(prompts)
        return text, format.thinking

    assert render(reasoning_effort="low") == ("{{ 6 * 7 }}|low<think>", "begun")
    assert render("a", reasoning_effort="none") == ("a|none<think></think>", "over")
    assert render("a", add_generation_prompt=False) == ("a|", "optional")
    assert render("<think>So", continue_final_message=True) == ("<think>So", "begun")
    named = {"type": "function", "function": {"name": "other"}}
    for message, fields in {
        "cannot both": {"continue_final_message": True, "add_generation_prompt": True},
        "not in tools": {"tools": LISTED, "tool_choice": named},
        "no tools": {"tool_choice": "required"},
        "tool_choice is": {"tool_choice": "any"},
        "a name of its own": {"tools": [{"type": "function", "function": {"name": 'a" | b'}}]},
        "not a valid function": {"tools": [{"type": "web_search"}]},
    }.items():
        with pytest.raises(ShardwrightError, match=message):
            render(**fields)


@pytest.mark.parametrize("written", ["c.function.name", "c.function | tojson"])
def test_a_template_with_calls_of_its_own_gets_the_history_as_given(written):
    calls = "{% for c in m.tool_calls or [] %}[call {{ " + written + " }}]{% endfor %}"
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + calls + "{% endfor %}"
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Noon"},
    ]
    spec = TokenizerSpec(chat_templates={"default": template})
    assert tool_template(spec).adapt(messages, []) == (messages, {})
