"""A request's title on the dashboard: the first words that its user wrote."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from twinkv_common.history.conversation import Message
from twinkv_common.history.spans import SpanScanner

_TITLE_CHARACTERS = 100
_READ_CHARACTERS = 1000  # enough for a title, once tags and runs of whitespace are gone
_OPENING_TAG = r"<(?P<name>[A-Za-z][\w-]*+)(?:\s[^<>]*+)?>"
# Codex puts a Markdown heading before the block that holds AGENTS.md.
_BLOCK_START = re.compile(rf"\s*+(?:#[^\n]*+\n\s*+)?{_OPENING_TAG}")
_TAG_ON_NEW_LINE = re.compile(rf"\n{_OPENING_TAG}")
_ANY_TAG = re.compile(r"</?[A-Za-z][^<>]*+>")


class _Parts(NamedTuple):
    last_block: str  # what the last of a text's leading blocks holds
    rest: str


def title_of(messages: Iterable[Message], scanner: SpanScanner) -> str:
    """Agents put tagged blocks, such as `<environment_context>`, around the user's words.

    Some put the words in a block too, such as `<task>`, so the last block serves if nothing else
    comes before the first reply.
    """
    in_block = ""
    for message in messages:
        if message.role == "assistant" and in_block:
            break
        if message.role != "user":
            continue
        parts = _after_blocks(scanner.split(message.text).visible)
        if parts.rest:
            words, *_ = _TAG_ON_NEW_LINE.split(parts.rest[:_READ_CHARACTERS])
            return _shortened(words)
        in_block = _shortened(_ANY_TAG.sub(" ", parts.last_block[:_READ_CHARACTERS])) or in_block
    return in_block or "Untitled"


def _after_blocks(text: str) -> _Parts:
    last_block = ""
    position = 0
    while opening := _BLOCK_START.match(text, position):
        closing_tag = f"</{opening['name']}>"
        end = text.find(closing_tag, opening.end())
        if end < 0:
            break
        last_block = text[opening.end() : end].strip() or last_block
        position = end + len(closing_tag)
    return _Parts(last_block, rest=text[position:].strip())


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    if len(line) <= _TITLE_CHARACTERS:
        return line
    return line[: _TITLE_CHARACTERS - 1] + "…"
