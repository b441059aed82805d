"""A thinking, tool-calling conversation under each published template."""

import json

import openai
import pytest

from tests.support.families import FAMILIES, TOOL, llama
from tests.support.models import real_template
from tests.support.serving import scripted, system, user
from twinkv_server.templates.jinja import compile_template

ARGUMENTS = {"force": True, "path": "  a.py\n", "lines": [1, 2]}
NOTE = "\n<system-reminder>Plan first.</system-reminder>"
STRICT = {**TOOL, "function": {**TOOL["function"], "strict": True}}


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    family = FAMILIES[request.param]
    with scripted(
        "--thinking", "on", model=family.model(tmp_path_factory.mktemp("model"))
    ) as server:
        yield server, family


def replayed(response):
    """As a careless client sends it back: no reasoning, new ids, arguments spelled anew."""
    message = response.choices[0].message
    calls = [
        {
            "id": f"id{n}",
            "function": {
                "name": "read",
                "arguments": json.dumps(json.loads(c.function.arguments), indent=1, sort_keys=True),
            },
        }
        for n, c in enumerate(message.tool_calls or ())
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"result {n}"}
        for n, c in enumerate(calls)
    ]
    return [{"role": "assistant", "content": message.content, "tool_calls": calls}, *results]


def templates_own_text(family, new_messages):
    """What the template writes between the end of a reply and the start of the next."""
    if family.template == "smollm2":
        new_messages = [
            user(f"<tool_response>\n{m['content']}\n</tool_response>") if m["role"] == "tool" else m
            for m in new_messages
        ]
    text = compile_template(real_template(family.template).read_text()).render(
        messages=[user("Hi"), {"role": "assistant", "content": "REPLY"}, *new_messages],
        tools=[TOOL],
        add_generation_prompt=True,
        enable_thinking=True,
        bos_token="",
        eos_token=family.special[0],
    )
    return text.split("REPLY")[1]


def test_every_turn_continues_from_the_sampled_tokens(served, own):
    server, family = served
    two = family.calls([("read", ARGUMENTS)] * (1 if family.calls is llama else 2))
    messages, expected, new = [system("Be brief."), user("Fix it." + NOTE)], None, []
    for said in (two, family.calls([("read", {"path": "b"})]), "Done.", two, "Done again."):
        server.say(family.thought + said)
        response = server.chat(*messages, tools=[TOOL], **own)
        [choice], report, context = response.choices, response.twinkv, server.engine.lanes[0].prompt
        if expected:
            assert context[: len(expected)] == expected
            assert server.spell(context[len(expected) :]) == templates_own_text(family, new)
            assert (report["cached"], report["reason"]) == (len(expected), None)
        assert getattr(choice.message, "reasoning_content", "") == "Let me look." * bool(
            family.thought
        )
        assert bool(report["warnings"]) == (family.template == "smollm2")
        if said == two:
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            assert [json.loads(c.function.arguments) for c in choice.message.tool_calls] == [
                ARGUMENTS
            ] * two.count("read")
        expected = context + server.service.model.tokenizer.encode(family.thought + said)
        reply, *new = replayed(response)
        if not new:
            messages[1], new = user("Fix it."), [user("Next." + NOTE)]
        messages += [reply, *new]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_admits_the_dialect_and_nothing_that_breaks_the_schema(served, choice):
    server, family = served

    def ask(said):
        server.say(family.thought + said)
        return server.chat(user("Go."), tools=[STRICT], tool_choice=choice).choices[0].message

    good = [ARGUMENTS, {"path": "<b>\n</x>", "mode": "fast", "note": None}][
        : 1 if family.calls is llama else 2
    ]
    calls = ask(family.calls([("read", one) for one in good])).tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == good
    for bad in ({"force": True}, {"path": "a", "lines": ["x"]}, {"path": "a", "mode": "slow"}):
        with pytest.raises(openai.InternalServerError, match="grammar"):
            ask(family.calls([("read", bad)]))
    if choice == "auto":
        assert ask("No need.").content == "No need."
    else:
        with pytest.raises(openai.InternalServerError, match="grammar"):
            ask("No need.")


NESTED = {
    "$ref": "#/$defs/all",
    "$defs": {
        "mode": {"enum": ["auto", True]},
        "all": {
            "properties": {
                "mode": {"anyOf": [{"$ref": "#/$defs/mode"}, {"type": "null"}]},
                "any": {"description": "Anything."},
                "parts": {"type": "array", "items": {"$ref": "#"}},
            },
            "required": ["mode"],
            "type": "object",
        },
    },
}


def test_strict_schemas_with_references_leave_other_tools_and_formats_free(served):
    server, family = served
    tools = [
        TOOL,
        {"type": "function", "function": {"name": "nest", "parameters": NESTED, "strict": True}},
    ]

    def ask(name, arguments):
        server.say(family.thought + family.calls([(name, arguments)]))
        [call] = server.chat(user("Go."), tools=tools).choices[0].message.tool_calls
        return json.loads(call.function.arguments)

    for name, good in [
        ("nest", {"mode": True, "any": "hello", "parts": [{"mode": "auto"}]}),
        ("nest", {"mode": None, "any": [1]}),
        ("read", {"path": "a", "force": False, "unknown": "b"}),
    ]:
        assert ask(name, good) == good
    for bad in ({}, {"mode": "zzz"}, {"mode": None, "parts": [[]]}):
        with pytest.raises(openai.InternalServerError, match="grammar"):
            ask("nest", bad)
    server.say(family.thought + '{"answer": 1}')
    response = server.chat(user("Go."), tools=tools, response_format={"type": "json_object"})
    assert response.choices[0].message.content == '{"answer": 1}'


def test_a_reply_stopped_after_one_call_is_closed_in_the_context(served, own):
    server, family = served
    said = family.thought + family.calls([("read", {"path": "one"})])
    server.say(said)
    options = {"tools": [TOOL], "parallel_tool_calls": False, **own}
    server.chat(user("Go."), *replayed(server.chat(user("Go."), **options)), **options)
    assert said + family.special[0] in server.context()


@pytest.mark.parametrize("effort", ["none", "minimal", "high", "max"])
def test_any_effort_suits_any_template(served, effort):
    server, family = served
    server.say(("" if effort == "none" else family.thought) + '{"a": 1}')
    response = server.chat(
        user("Go."), reasoning_effort=effort, response_format={"type": "json_object"}
    )
    assert response.choices[0].message.content == '{"a": 1}'
    thought = response.usage.completion_tokens_details.reasoning_tokens
    assert bool(thought) == bool(family.thought and effort != "none")


def test_untidy_histories_render_with_nothing_lost(served):
    server, _ = served
    calls = [
        {"id": name, "function": {"name": "read", "arguments": text}}
        for name, text in (("a", ""), ("b", '{"cut'))
    ]
    server.chat(
        system("[0]"),
        {"role": "developer", "content": "[1]"},
        {"role": "assistant", "content": "[2]"},
        {"role": "tool", "tool_call_id": "gone", "content": "[3]"},
        {"role": "assistant", "content": None},
        user(
            [{"type": "text", "text": "[4]"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
        ),
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "[6]"},
        {"role": "tool", "tool_call_id": "a", "content": "[5]"},
        system("[7]"),
        tools=[TOOL],
    )
    places = [server.context().index(f"[{n}]") for n in range(8)]
    assert places == sorted(places)
    assert "[image_url omitted" in server.context()
