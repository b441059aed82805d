"""The template that twinkv brings for DeepSeek V4, against prompts in its published format."""

import json
import shutil

import openai
import pytest

from tests.support.deepseek_v4 import ASSISTANT, BOS, EOS, MARKUP, SPECIAL, USER, calls_text
from tests.support.families import DSML, TOOL
from tests.support.models import stand_in_model
from tests.support.serving import reply_of, scripted, system, user
from tests.support.turns import GO, reminded
from twinkv_server.model_files import ModelFiles
from twinkv_server.templates.source import BUNDLED, template_source

TEMPLATE = BUNDLED / "deepseek_v4.jinja"
THOUGHT = "Let me look.</think>"
ARGUMENTS = {"force": True, "path": "  a.py\n", "lines": [1, 2]}
STRICT = TOOL | {"function": TOOL["function"] | {"strict": True}}
UNTHINKING = {"extra_body": {"thinking": {"type": "disabled"}}}
ANSWERED = [
    system("Be brief."),
    user("One."),
    {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."},
    user("Two."),
]


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = stand_in_model(tmp_path_factory.mktemp("model"), "smollm2", SPECIAL, MARKUP)
    shutil.copy(TEMPLATE, folder / "chat_template.jinja")
    with scripted("--ctx", 8192, model=folder) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.say(f"{THOUGHT}Fine.")
    return shared_server


def call(call_id, arguments):
    return {"id": call_id, "function": {"name": "read", "arguments": json.dumps(arguments)}}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


@pytest.mark.parametrize(
    ("model_type", "own", "given", "expected"),
    [
        ("deepseek_v4", None, None, TEMPLATE.read_text("utf-8")),
        ("deepseek_v4", "{{ own }}", None, "{{ own }}"),
        ("deepseek_v4", None, "{{ given }}", "{{ given }}"),
        ("deepseek_v41", None, None, None),
    ],
    ids=["bundled", "own", "given", "another family"],
)
def test_it_is_the_last_resort_of_its_family_alone(tmp_path, model_type, own, given, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": own}))
    override = None
    if given:
        override = tmp_path / "given"
        override.write_text(given)
    assert template_source(ModelFiles("", tmp_path, spec=None), override) == expected


@pytest.mark.parametrize(
    ("options", "earlier", "last"),
    [
        ({}, "</think>", "<think>"),
        ({"reasoning_effort": "low"}, "</think>", "<think>"),
        ({"reasoning_effort": "none"}, "</think>", "</think>"),
        (UNTHINKING, "</think>", "</think>"),
        (
            {"extra_body": {"chat_template_kwargs": {"drop_thinking": False}}},
            "<think>Hm.</think>",
            "<think>",
        ),
    ],
)
def test_a_chat_without_tools(server, own, options, earlier, last):
    server.chat(*ANSWERED, **options, **own)
    assert server.context() == (
        f"{BOS}Be brief.{USER}One.{ASSISTANT}{earlier}Yes.{EOS}{USER}Two.{ASSISTANT}{last}"
    )


@pytest.mark.parametrize("effort", ["xhigh", "max"])
def test_the_highest_effort_is_asked_for_before_the_system_text(server, own, effort):
    server.chat(*ANSWERED, reasoning_effort=effort, **own)
    assert server.context().startswith(f"{BOS}Reasoning Effort: Absolute maximum with no")
    assert f"is left unchecked.\n\nBe brief.{USER}One." in server.context()


def test_with_tools_every_thought_stays_and_results_share_a_turn_in_the_order_of_calls(server, own):
    calls = [call("a", {"path": "é\n", "items": [1, {"k": "é"}]}), call("b", {})]
    server.chat(
        *ANSWERED,
        {"role": "assistant", "content": "Reading.", "tool_calls": calls},
        result("b", "Second."),
        result("a", "First."),
        system("Hurry."),
        user("Well?"),
        tools=[TOOL, TOOL | {"function": TOOL["function"] | {"name": "view"}}],
        **own,
    )
    head, _, turns = server.context().partition(USER)
    schemas = [json.dumps(TOOL["function"] | {"name": name}) for name in ("read", "view")]
    assert head.startswith(f"{BOS}Be brief.\n\n## Tools\n\nYou have access to a set of tools")
    assert head.endswith(
        f"\n\n### Available Tool Schemas\n\n{schemas[0]}\n{schemas[1]}\n\nYou MUST strictly follow"
        " the above defined tool name and parameter schemas to invoke tool calls.\n"
    )
    assert turns == (
        f"One.{ASSISTANT}<think>Hm.</think>Yes.{EOS}{USER}Two.{ASSISTANT}<think></think>Reading.\n\n"
        f"<{DSML}tool_calls>\n"
        f'<{DSML}invoke name="read">\n'
        f'<{DSML}parameter name="path" string="true">é\n</{DSML}parameter>\n'
        f'<{DSML}parameter name="items" string="false">[1, {{"k": "é"}}]</{DSML}parameter>\n'
        f"</{DSML}invoke>\n"
        f'<{DSML}invoke name="read">\n\n</{DSML}invoke>\n'
        f"</{DSML}tool_calls>{EOS}"
        f"{USER}<tool_result>First.</tool_result>\n\n<tool_result>Second.</tool_result>\n\n"
        f"Hurry.\n\nWell?{ASSISTANT}<think>"
    )


def test_a_replayed_call_costs_its_result_and_keeps_the_hidden_thought(server, own):
    said = f"{THOUGHT}\n\n{calls_text([('read', ARGUMENTS)])}"
    server.say(said)
    first = server.chat(reminded("Fix it.", "Plan first."), tools=[TOOL], **own)
    message, context = first.choices[0].message, server.context()
    assert (message.reasoning_content, message.content) == ("Let me look.", None)
    assert [json.loads(one.function.arguments) for one in message.tool_calls] == [ARGUMENTS]
    replayed = {"role": "assistant", "tool_calls": [call("x", dict(sorted(ARGUMENTS.items())))]}
    second = server.chat(user("Fix it."), replayed, result("x", "42"), tools=[TOOL], **own)
    tail = f"{EOS}{USER}<tool_result>42</tool_result>{ASSISTANT}<think>"
    assert server.context() == context + said + tail
    assert second.twinkv["prefilled"] == len(server.service.model.tokenizer.encode(tail))
    assert first.twinkv["warnings"] == second.twinkv["warnings"] == []


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("options", "thought"), [({}, THOUGHT), (UNTHINKING, "")])
def test_the_grammar_admits_a_call_as_the_template_writes_it(server, choice, options, thought):
    def ask(arguments):
        server.say(f"{thought}\n\n{calls_text([('read', arguments)])}")
        return server.chat(GO, tools=[STRICT], tool_choice=choice, **options).choices[0].message

    message = ask(ARGUMENTS)
    assert message.content is None
    assert [json.loads(one.function.arguments) for one in message.tool_calls] == [ARGUMENTS]
    with pytest.raises(openai.InternalServerError, match="grammar"):
        ask({"force": True})


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_with_no_arguments_may_have_the_blank_line_of_the_template(server, choice):
    tool = {"type": "function", "function": {"name": "wait", "strict": True}}
    tool["function"]["parameters"] = {"type": "object", "properties": {}}
    invoke = f'<{DSML}invoke name="wait">\n\n</{DSML}invoke>'
    server.say(f"{THOUGHT}\n\n<{DSML}tool_calls>\n{invoke}\n</{DSML}tool_calls>")
    response = server.chat(GO, tools=[tool], tool_choice=choice)
    assert [one.function.arguments for one in response.choices[0].message.tool_calls] == ["{}"]
    assert response.twinkv["warnings"] == []


def test_what_a_user_or_a_tool_says_is_never_markup(server, own):
    model = server.service.model
    server.chat(user("".join(SPECIAL + MARKUP)), **own)
    controls = {model.tokenizer.vocabulary.pieces.index(text.encode()) for text in SPECIAL + MARKUP}
    written = [token for token in server.engine.lanes[0].prompt if token in controls]
    assert server.spell(written) == f"{BOS}{USER}{ASSISTANT}<think>"
    assert server.spell(model.stop_tokens) == EOS


def test_an_amendment_opens_the_users_turn(server, own):
    rules = "".join(f"Rule {n} is to take great care of everything.\n" for n in range(250))
    first = server.chat(system(f"{rules}Date: Monday"), user("Hi."), **own)
    context = server.context()
    second = server.chat(system(f"{rules}Date: Tuesday"), user("Hi."), reply_of(first), GO, **own)
    note = server.context().removeprefix(f"{context}{THOUGHT}Fine.{EOS}{USER}")
    assert second.twinkv["amended"] and note.startswith("The system instructions have changed.")
    assert note.endswith(f'Tuesday"\n\nGo on.{ASSISTANT}<think>')
