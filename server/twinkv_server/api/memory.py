"""Recent responses by id: to explain a miss against one, and for `previous_response_id`."""

import json
import threading
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

import cachetools

from twinkv_common.history.conversation import Conversation, Message

from ..events import Done, GenerationRequest

_SUMMARIES = 20_000
_STORED_CHARACTERS = 128 << 20

Cause = Literal["conversation", "tools", "thinking", "system", "messages"]


class Miss(NamedTuple):
    cause: Cause | None  # None if the request is as it was, and the state is gone
    tokens: int


@dataclass(frozen=True)
class Summary:
    hashes: dict[Cause, int]
    prompt_tokens: int

    def miss(self, ask: GenerationRequest, done: Done) -> Miss | None:
        """Why a later request reused less than this one's prompt."""
        missed = min(self.prompt_tokens, done.prompt_tokens) - done.cached_tokens
        now = _hashes(ask)
        cause = next((cause for cause in now if now[cause] != self.hashes[cause]), None)
        if missed <= 0 or (
            not cause and done.cached_tokens and not done.report["reason"] and missed < 8
        ):
            return None  # a repeated request always computes its last few tokens
        lost_state = any(word in (done.report["reason"] or "") for word in ("evicted", "failure"))
        return Miss(cause or (None if lost_state else "messages"), missed)


class Memory:
    def __init__(self, replica: int | None = None) -> None:
        self.id_prefix = "" if replica is None else f"{replica}x"  # by which a gateway finds it
        self._lock = threading.Lock()
        self._summaries = cachetools.LRUCache[str, Summary](_SUMMARIES)
        self._histories = cachetools.LRUCache[str, tuple[Message, ...]](_STORED_CHARACTERS, _size)

    def remember(
        self,
        key: str,
        ask: GenerationRequest,
        done: Done,
        history: tuple[Message, ...] | None = None,
    ) -> None:
        summary = Summary(_hashes(ask), done.prompt_tokens)
        with self._lock:
            self._summaries[key] = summary
            if history and _size(history) <= _STORED_CHARACTERS:
                self._histories[key] = history

    def summary(self, key: str) -> Summary | None:
        with self._lock:
            return self._summaries.get(key)

    def history(self, key: str) -> tuple[Message, ...] | None:
        with self._lock:
            return self._histories.get(key)


def _hashes(ask: GenerationRequest) -> dict[Cause, int]:
    assert isinstance(ask.prompt, Conversation)
    return {
        "tools": hash(json.dumps(ask.prompt.tools, sort_keys=True)),
        "thinking": hash((ask.thinking, ask.effort)),
        "system": hash(tuple(takewhile(lambda m: m.role == "system", ask.prompt.messages))),
        "conversation": hash(ask.prompt.id),
    }


def _size(history: tuple[Message, ...]) -> int:
    calls = sum(len(call.arguments) for message in history for call in message.calls)
    return calls + sum(len(message.text) + len(message.reasoning) + 256 for message in history)
