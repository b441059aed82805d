import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinkv_common.history.spans import SpanScanner

A, B = "<system-reminder>a</system-reminder>", "<environment_details>\nb\n</environment_details>"
split = SpanScanner().split


@pytest.mark.parametrize(
    ("text", "visible", "spans"),
    [
        (f"Hi\n\n{A}", "Hi", [A]),
        (f"{A}\n{B}\nHi", "Hi", [A, B]),
        (f"one\n{A}\ntwo", "one\ntwo", [A]),
        (f"one\n{A}\n{B}\ntwo", "one\ntwo", [A, B]),
        (f"one {A}two", "one two", [A]),
        ("Hi <system-reminder>never closed", "Hi <system-reminder>never closed", []),
        ("Hi </system-reminder>", "Hi </system-reminder>", []),
        (f"Why <system-reminder>?\n{A}", "Why <system-reminder>?", [A]),
        (
            f"Hi<system-reminder>{B}{A}</system-reminder>",
            "Hi",
            [f"<system-reminder>{B}{A}</system-reminder>"],
        ),
        (
            '<system-reminder n="1">a</system-reminder>',
            "",
            ['<system-reminder n="1">a</system-reminder>'],
        ),
        ("<system-reminders>a</system-reminders>", "<system-reminders>a</system-reminders>", []),
    ],
)
def test_split(text, visible, spans):
    assert split(text) == (visible, tuple(spans))


def test_a_tag_is_a_name_and_not_a_pattern():
    assert SpanScanner(["a.b"]).split("<a.b>1</a.b><axb>2</axb>") == (
        "<axb>2</axb>",
        ("<a.b>1</a.b>",),
    )


TAGS = [
    f"<{slash}{name}>" for slash in ("", "/") for name in ("system-reminder", "environment_details")
]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*TAGS, "x", "y", " ", "\n"])).map("".join))
def test_only_whitespace_is_lost(text):
    visible, spans = split(text)
    assert sorted("".join((visible + "".join(spans)).split())) == sorted("".join(text.split()))
