"""Which record a request continues."""

from dataclasses import replace

import pytest

from tests.support.harness import system, user
from twinkv_common.history.conversation import Conversation, Message, ToolCall
from twinkv_common.history.ledger import Carryover, Ledger
from twinkv_common.history.spans import SpanScanner
from twinkv_common.history.visible import chain

A, B = (f"<system-reminder>{text}</system-reminder>" for text in "ab")
OK, NEXT = Message("assistant", "OK"), user("Next")


def links(*messages, **more):
    return chain(Conversation(messages, **more), SpanScanner())


def record(ledger, tokens, *messages):
    parent = ledger.find(links(*messages[:-1])).record
    ledger.add(parent, links(*messages), tokens, len(tokens), Carryover())


def found(ledger, *messages, **more):
    record = ledger.find(links(*messages, **more)).record
    return record and record.tokens()


def call(call_id, arguments='{"a": 1, "b": true}'):
    return Message("assistant", "", calls=(ToolCall(call_id, "read", arguments),))


@pytest.mark.parametrize(
    ("replay", "covered"),
    [
        ([user(f"Hi\n{A}\n{B}")], True),
        ([user(f"Hi\n{B}")], True),
        ([user("Hi")], True),
        ([user("Hi"), user(A)], True),
        ([user(f"Hi\n{B}\n{A}")], False),
        ([user(f"Hi\n{A}\n{A}")], False),
        ([user(f"Hi\n{A.replace('>a<', '>c<')}")], False),
        ([user("Hi"), system(A)], False),
        ([user("Ho")], False),
    ],
)
def test_a_record_covers_only_the_spans_that_it_holds(replay, covered):
    ledger = Ledger()
    record(ledger, [1], user(f"Hi\n{A}\n{B}"), OK)
    assert found(ledger, *replay, OK, NEXT) == ([1] if covered else None)


def test_a_span_that_moves_to_an_older_message_is_new_there():
    ledger = Ledger()
    record(ledger, [1], user("Hi"), OK)
    record(ledger, [1, 2], user("Hi"), OK, user(f"Next {A}"), OK)
    lookup = ledger.find(links(user(f"Hi {A}"), OK, NEXT, OK, NEXT))
    assert lookup.record is None
    assert "messages[0]" in lookup.reason


def test_a_message_of_spans_alone_is_new_after_the_reply_and_hidden_once_answered():
    ledger = Ledger()
    record(ledger, [1], user("Hi"), OK)
    assert found(ledger, user("Hi"), OK, user(A), NEXT) == [1]
    record(ledger, [1, 2], user("Hi"), OK, user(A), NEXT, OK)
    assert ledger.find(links(user("Hi"), OK, NEXT, OK, NEXT)).hides_at.index == 1
    assert found(ledger, user("Hi"), OK, user(B), NEXT, OK, NEXT) == [1]


def test_indentation_counts_where_no_span_explains_it():
    ledger = Ledger()
    record(ledger, [1], user("  return x"), OK)
    assert found(ledger, user("return x"), OK, NEXT) is None


def test_a_reply_holds_no_spans():
    ledger = Ledger()
    record(ledger, [1], user("Hi"), Message("assistant", f"OK {A}"))
    assert found(ledger, user("Hi"), OK, NEXT) is None


def test_reasoning_may_be_omitted_but_not_changed():
    ledger, thought = Ledger(), replace(OK, reasoning="hmm")
    record(ledger, [1], user("Hi"), thought)
    record(ledger, [1, 2], user("Hi"), OK, NEXT, OK)
    assert found(ledger, user("Hi"), thought, NEXT, OK, NEXT) == [1, 2]
    assert found(ledger, user("Hi"), replace(OK, reasoning="aha"), NEXT) is None


def test_arguments_compare_as_json_and_call_ids_only_pair():
    ledger = Ledger()
    record(ledger, [1], user("Hi"), call("x"), Message("tool", "42", call_id="x"), OK)
    result = Message("tool", "42", call_id="y")
    assert found(ledger, user("Hi"), call("y", '{"b":true,"a":1}'), result, OK, NEXT) == [1]
    assert found(ledger, user("Hi"), call("y", '{"b":1,"a":1}'), result, OK, NEXT) is None


def test_an_argument_at_its_default_is_no_change():
    schema = {"properties": {"b": {"default": False}}}
    tools = ({"function": {"name": "read", "parameters": schema}},)
    absent, default, other = (
        links(call("x", arguments), tools=tools)[-1].key
        for arguments in ("{}", '{"b": false}', '{"b": 0}')
    )
    assert absent == default != other


def test_among_records_that_hide_different_things():
    ledger = Ledger()
    record(ledger, [1], user(f"Hi {A}"), call("x"))
    record(ledger, [2], user(f"Hi {B}"), call("y"))
    assert found(ledger, user("Hi"), call("x")) == [1]
    assert found(ledger, user("Hi"), call("z")) is None
    assert "several records" in ledger.find(links(user("Hi"), call("z"))).reason
    record(ledger, [3], user("Hi"), call("w"))
    assert found(ledger, user("Hi"), call("z")) == [3]


@pytest.mark.parametrize(
    "other",
    [{"tenant": "t"}, {"id": "c"}, {"tools": ({"name": "f"},)}, {"template_options": {"x": 1}}],
)
def test_nothing_hidden_crosses_to_another_root(other):
    ledger = Ledger()
    record(ledger, [1], user(f"Hi {A}"), OK)
    assert found(ledger, user("Hi"), OK, NEXT, **other) is None


def test_the_reason_names_an_edit_and_spares_a_new_conversation():
    ledger = Ledger()
    record(ledger, [1], system("S"), user("Hi"), OK)
    assert "messages[1]" in ledger.find(links(system("S"), user("Ho"), OK, NEXT)).reason
    assert "tools" in ledger.find(links(system("S"), user("Hi"), OK, tools=({},))).reason
    assert ledger.find(links(system("S"), user("Ho"))).reason is None


def test_a_full_ledger_drops_idle_conversations_and_keeps_the_live_one_whole():
    ledger, messages, tokens = Ledger(max_bytes=60_000), [], []
    for n in range(20):
        messages, tokens = [*messages, user(f"turn {n}"), OK], [*tokens, n]
        record(ledger, tokens, *messages)
        record(ledger, [0] * 1000, user(f"other {n}"), OK)
    assert ledger.nbytes <= 60_000
    assert found(ledger, *messages, NEXT) == tokens
    assert found(ledger, user("other 0"), OK, NEXT) is None
