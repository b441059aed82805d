"""Reads a request just far enough to know its conversation."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from twinkv_common.history.conversation import Conversation, Message
from twinkv_common.history.spans import DEFAULT_TAGS, SpanScanner
from twinkv_common.history.visible import chain, conversation_key

from ..api.memory import Memory
from ..api.routes import read_request
from ..api.wire import Writer

_BARE_PREFIX = 1024  # characters or tokens of a prompt that has no messages


class Affinity(NamedTuple):
    key: bytes
    pinned: int | None
    writer: Writer  # to word a failure in mid-stream


class _Elsewhere(Memory):
    """Stored responses are on the replica that their id names."""

    asked = ""

    def history(self, key: str) -> tuple[Message, ...]:
        self.asked = key
        return (Message("user", key),)


def read_affinity(path: str, body: bytes, tenant: str, tags: Sequence[str]) -> Affinity:
    memory, scanner = _Elsewhere(), SpanScanner([*DEFAULT_TAGS, *tags])
    exchange = read_request(path, body, "", memory, False)
    prompt = exchange.ask.prompt
    if not isinstance(prompt, Conversation):
        prompt = Conversation((Message("user", str(prompt[:_BARE_PREFIX])),))
    roles = [message.role for message in prompt.messages]
    first = roles.index("user") if "user" in roles else len(roles)
    end = roles.index("assistant", first) if "assistant" in roles[first:] else len(roles)
    opening = replace(prompt, messages=prompt.messages[:end], tenant=tenant)
    holder = re.match(r"resp_([0-9]{1,6})x", memory.asked)
    key = conversation_key(opening, chain(opening, scanner))
    return Affinity(key, int(holder[1]) if holder else None, exchange.writer)
