"""Seeded fuzzing. Nothing may raise but a refusal."""

import copy
import json
import random
from collections import Counter

import pytest

from tests.families import FAMILIES, SCHEMA, TOOL
from tests.models import real_template
from twinkv_common.errors import RequestError
from twinkv_common.spans import SpanScanner
from twinkv_server.api.memory import Memory
from twinkv_server.api.routes import read_request
from twinkv_server.replies.parser import ReplyParser, Syntax
from twinkv_server.template import ChatTemplate

TEXT = {"type": "text", "text": "Hi <system-reminder>x</system-reminder>"}
CALL = {"name": "read", "arguments": '{"path": "a"}'}
COMMON = {"temperature": 0.5, "top_k": 3, "seed": 1, "stream": True}
SEEDS = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": [TEXT]},
            {"role": "user", "content": "Read."},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "logit_bias": {"5": 1},
        "stop": ["x"],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT, {"type": "document", "source": TEXT}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "s"},
                    {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}],
            },
        ],
        "tools": [{"name": "read", "input_schema": SCHEMA, "strict": True}],
        "thinking": {"type": "enabled", "budget_tokens": 2000},
        "metadata": {"user_id": "u"},
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "id": "r", "summary": [TEXT]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "ok"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]},
            {"type": "function", "name": "read", "parameters": SCHEMA},
        ],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}
ODD = [
    None,
    True,
    0,
    -1,
    2**70,
    1e308,
    "",
    "\0",
    "\ud83d",
    "<|im_end|>",
    "assistant",
    "#",
    [],
    {},
    [[]],
    [None],
    {"type": []},
    {"$ref": "#"},
]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(rng, seed):
    body = json.loads(json.dumps(seed | COMMON))
    for _ in range(rng.randint(1, 3)):
        (parent, key), (other, other_key) = rng.choices(list(places(body)), k=2)
        parent[key] = copy.deepcopy(rng.choice(ODD) if rng.random() < 0.7 else other[other_key])
        if rng.random() < 0.2:
            del parent[key]
    data = json.dumps(body).encode()
    at = rng.randrange(len(data))
    return data if rng.random() < 0.95 else data[:at] + rng.randbytes(2) + data[at + 1 :]


@pytest.mark.parametrize("path", SEEDS)
def test_a_request_is_planned_or_refused(qwen, path):
    rng, outcomes = random.Random(0), Counter()
    for _ in range(1500):
        try:
            exchange = read_request(path, mutated(rng, SEEDS[path]), "m", Memory(), False)
            qwen.service.prepare(exchange.ask)
            "".join(exchange.writer.opening(1)).encode()
            outcomes["planned"] += 1
        except RequestError as error:
            str(error).encode()
            outcomes["refused"] += 1
    assert min(outcomes["planned"], outcomes["refused"]) > 200


def test_the_span_scanner_loses_no_text():
    rng, scanner = random.Random(0), SpanScanner(["a", "b"])
    for _ in range(5000):
        text = "".join(
            rng.choices(["<a>", "</a>", "<b x>", "</b>", "<", ">", "/", "a", " ", "\n"], k=12)
        )
        visible, spans = scanner.split(text)
        assert all(span in text for span in spans)
        assert sorted("".join((visible + "".join(spans)).split())) == sorted("".join(text.split()))


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_coder", "llama3_1", "mistral_medium_3_5", "deepseekv4_1_flash"]
)
def test_a_mangled_reply_parses_the_same_however_it_is_split(name, smollm2):
    family, rng = FAMILIES[name], random.Random(0)
    special = {"bos_token": "", "eos_token": ""}
    traits = ChatTemplate(real_template(name).read_text(), smollm2.tokenizer, special).traits
    syntax = Syntax(
        traits.thinking or ("<think>", "</think>"), False, traits.dialect, {"read": SCHEMA}
    )
    sound = family.thought + family.calls(
        [("read", {"path": "a\n\u00e9", "lines": [1], "force": True})]
    )

    def parsed(parts):
        parser = ReplyParser(syntax)
        events = [event for part in parts for event in parser.feed(part)] + parser.end(cut=False)
        return "".join(getattr(event, "text", f"<{type(event).__name__}>") for event in events)

    for _ in range(400):
        text = sound
        for _ in range(rng.randint(1, 4)):
            at, source = rng.randrange(len(text) + 1), rng.randrange(len(sound))
            extra = rng.choice(
                [sound[source : source + rng.randrange(30)], *'"\\{}[]<>\n', "\\ud83d"]
            )
            text = text[:at] + extra + text[at + rng.randrange(8) :]
        assert parsed([text]).encode() == parsed(text).encode()
