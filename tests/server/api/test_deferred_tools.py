"""Tools that are loaded in mid-conversation, through the official SDKs."""

import pytest
from openai.types.responses import ResponseToolSearchCall

QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
LINE = {"type": "object", "properties": {"line": {"type": "integer"}}}
DESCRIPTION = "Jumps to a line."
ASK = {"role": "user", "content": "Go to line 7."}

FIND = {"name": "Find", "input_schema": QUERY}
JUMP = {"name": "Jump", "description": DESCRIPTION, "input_schema": LINE, "defer_loading": True}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": QUERY}
FUNCTION = {"type": "function", "name": "Jump", "description": DESCRIPTION, "parameters": LINE}
DEFERRED_FUNCTION = FUNCTION | {"defer_loading": True}


def call(name, parameter, value):
    return (
        f"<tool_call>\n<function={name}>\n<parameter={parameter}>\n{value}\n</parameter>\n"
        "</function>\n</tool_call>"
    )


def assert_only_the_result_is_new(server, report, earlier_tokens):
    before, _, result = server.context().partition("<tool_response>")
    assert DESCRIPTION not in before and DESCRIPTION in result
    assert report["reason"] is None and report["cached"] >= earlier_tokens


def messages(server, own, history, tools):
    metadata = {"user_id": own["prompt_cache_key"]}
    return server.claude.messages.create(
        model="any", max_tokens=99, messages=history, tools=tools, metadata=metadata
    )


def after_a_reference(first, name):
    reference = [{"type": "tool_reference", "tool_name": name}]
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": reference}
    return [
        ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]


@pytest.mark.parametrize("at_first", [[FIND], [FIND, JUMP]], ids=["sent late", "always sent"])
def test_a_referenced_tool_costs_only_its_definition_and_can_be_called(qwen, own, at_first):
    qwen.say(call("Find", "query", "jump"))
    first = messages(qwen, own, [ASK], at_first)
    qwen.say(call("Jump", "line", 7))
    second = messages(qwen, own, after_a_reference(first, "Jump"), [FIND, JUMP])
    assert_only_the_result_is_new(qwen, second.twinkv, first.twinkv["prefilled"])
    assert [(block.name, block.input) for block in second.content] == [("Jump", {"line": 7})]
    assert not second.twinkv["warnings"]


def test_a_reference_to_a_tool_that_has_gone_says_so(qwen, own):
    qwen.say(call("Find", "query", "jump"))
    first = messages(qwen, own, [ASK], [FIND])
    messages(qwen, own, after_a_reference(first, "Jump"), [FIND])
    assert "The tool Jump is no longer offered." in qwen.context()


HOSTED = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}


@pytest.mark.parametrize("tools", [[JUMP], [FIND, HOSTED, JUMP]])
def test_a_tool_that_nothing_could_load_is_in_the_head_of_messages(qwen, own, tools):
    messages(qwen, own, [ASK], tools)
    assert DESCRIPTION in qwen.context()


@pytest.mark.parametrize("others", [[], [{"type": "tool_search"}]])
def test_a_tool_that_nothing_could_load_is_in_the_head_of_responses(qwen, own, others):
    qwen.client.responses.create(
        model="any", input=[ASK], tools=[*others, DEFERRED_FUNCTION], **own
    )
    assert DESCRIPTION in qwen.context()


def respond(server, stream, **request):
    request |= {"model": "any", "reasoning": {"effort": "none"}}
    if not stream:
        return server.client.responses.create(**request)
    events = list(server.client.responses.create(stream=True, **request))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    return events[-1].response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    "tools", [[SEARCH], [SEARCH, DEFERRED_FUNCTION]], ids=["found", "declared"]
)
def test_a_searched_tool_costs_only_its_definition_and_stays_loaded(
    qwen, own, tools, stored, stream
):
    history = []
    previous = None

    def go_on(item):
        nonlocal previous
        history.append(item)
        request = {"input": history}
        if stored:
            request = {"input": [item], "previous_response_id": previous and previous.id}
        previous = respond(qwen, stream, tools=tools, **request, **own)
        history.extend(each.model_dump() for each in previous.output)
        return previous

    qwen.say(call("tool_search", "query", "jump"))
    first = go_on(ASK)
    search = ResponseToolSearchCall.model_validate(first.output[0].model_dump())
    assert (search.execution, search.arguments) == ("client", {"query": "jump"})

    qwen.say(call("editor.Jump", "line", 7))
    found = [{"type": "namespace", "name": "editor", "tools": [DEFERRED_FUNCTION]}]
    second = go_on({"type": "tool_search_output", "call_id": search.call_id, "tools": found})
    assert_only_the_result_is_new(qwen, second.twinkv, first.usage.input_tokens)

    [jump] = second.output
    third = go_on({"type": "function_call_output", "call_id": jump.call_id, "output": "Done."})
    assert third.twinkv["reason"] is None
    for [item] in (second.output, third.output):
        assert (item.namespace, item.name, item.arguments) == ("editor", "Jump", '{"line": 7}')


def test_a_tool_is_defined_once_however_often_it_is_referenced(qwen, own):
    qwen.say(call("Find", "query", "jump"))
    history = after_a_reference(messages(qwen, own, [ASK], [FIND, JUMP]), "Jump")
    history[-1]["content"][0]["content"] *= 3
    messages(qwen, own, history, [FIND, JUMP])
    assert qwen.context().count(DESCRIPTION) == 1


def test_a_forced_tool_is_shown_though_it_was_never_loaded(qwen, own):
    qwen.say(call("Jump", "line", 7))
    choice = {"type": "tool", "name": "Jump"}
    qwen.claude.messages.create(
        model="any", max_tokens=99, messages=[ASK], tools=[FIND, JUMP], tool_choice=choice
    )
    assert DESCRIPTION in qwen.context()
    choice = {"type": "function", "name": "Jump"}
    respond(qwen, False, input=[ASK], tools=[SEARCH, DEFERRED_FUNCTION], tool_choice=choice, **own)
    assert DESCRIPTION in qwen.context()


def test_a_request_with_no_tools_reads_no_call_to_a_loaded_one(qwen, own):
    search = {"type": "tool_search_call", "call_id": "a", "arguments": {}}
    found = {"type": "tool_search_output", "call_id": "a", "tools": [DEFERRED_FUNCTION]}
    qwen.say(call("Jump", "line", 7))
    [item] = respond(qwen, False, input=[ASK, search, found], **own).output
    assert item.type == "message"


def test_the_search_can_be_among_the_allowed_tools(qwen, own):
    qwen.say(call("tool_search", "query", "jump"))
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "tool_search"}]}
    [item] = respond(qwen, False, input=[ASK], tools=[SEARCH], tool_choice=choice, **own).output
    assert item.type == "tool_search_call"
