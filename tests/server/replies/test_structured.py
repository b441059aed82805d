"""Grammars over real sampling, checked by the jsonschema library."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.models import BACKENDS, HYBRID, SMOLLM2
from tests.support.serving import serving, user

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}
SCHEMAS = [
    CITY,
    {
        "type": "array",
        "items": {"type": "integer", "minimum": 1, "maximum": 99},
        "minItems": 1,
        "maxItems": 3,
    },
    {**CITY, "properties": {"city": {"type": "string", "pattern": "^[A-Z][a-z]{2,6}$"}}},
    {
        **CITY,
        "properties": {"city": {"$ref": "#/$defs/kind"}},
        "$defs": {"kind": {"enum": ["Oslo", "東京", None]}},
    },
    {"anyOf": [{"type": "boolean"}, CITY]},
]


@pytest.fixture(
    scope="module",
    params=[
        *((HYBRID, backend) for backend in BACKENDS),
        *(pytest.param((SMOLLM2, backend), marks=pytest.mark.slow) for backend in BACKENDS),
    ],
    ids=lambda param: f"{'hybrid' if param[0] == HYBRID else 'smollm2'}-{param[1]}",
)
def server(request):
    model, backend = request.param
    with serving(model, "--backend", backend, "--ctx", 512) as server:
        yield server


def test_fifty_sampled_replies_validate(server):
    def sample(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        [choice] = server.chat(
            user("Name a city."), response_format=form, temperature=1, seed=seed
        ).choices
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
        return choice.message.content

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(sample, range(50)))) > 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "server", [(SMOLLM2, backend) for backend in BACKENDS], ids=BACKENDS, indirect=True
)
def test_a_forced_call_round_trips_through_each_sdk(server):
    question = user("Weather in Paris?")
    function = {"name": "f", "parameters": CITY}
    tools = [{"type": "function", "function": function}]

    first = server.chat(
        question, tools=tools, tool_choice={"type": "function", "function": {"name": "f"}}
    )
    [call] = first.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    second = server.chat(question, first.choices[0].message, result, tools=tools, max_tokens=2)
    assert second.twinkv["cached"] >= first.usage.total_tokens - 1

    options = {"model": "any", "tools": [{"name": "f", "input_schema": CITY}]}
    create = server.claude.messages.create
    first = create(
        messages=[question], tool_choice={"type": "tool", "name": "f"}, max_tokens=99, **options
    )
    [call] = first.content
    jsonschema.validate(call.input, CITY)
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}])
    second = create(
        messages=[question, {"role": "assistant", "content": [call]}, result],
        max_tokens=2,
        **options,
    )
    assert (first.stop_reason, second.twinkv["reason"]) == ("tool_use", None)

    options = {"model": "any", "tools": [{"type": "function", **function}]}
    create = server.client.responses.create
    first = create(input=[question], tool_choice={"type": "function", "name": "f"}, **options)
    [call] = first.output
    jsonschema.validate(json.loads(call.arguments), CITY)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    second = create(input=[result], previous_response_id=first.id, max_output_tokens=2, **options)
    assert second.twinkv["cached"] >= first.usage.total_tokens - 1
