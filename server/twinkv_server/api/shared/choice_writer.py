"""The base of the writers for Chat Completions and Completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from twinkv_common.history.conversation import Message

from ...events import CallBroken, CallEnd, Delta, Done, Logprob, Scores
from ...json_input import Json
from .openai_errors import openai_error_body
from .sse import frame

_UNSENT_EVENTS = (CallEnd, CallBroken)  # these APIs have no way to say that a call has ended


class ChoiceWriter(ABC):
    """A `Writer` for an API whose responses and chunks hold a list of one choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # the `object` field of a whole response
    chunk_object: ClassVar[str]  # the `object` field of a chunk
    prompt_field: ClassVar[str]  # the API's name for the prompt, which errors quote

    def __init__(self, model: str, *, wants_logprobs: bool, wants_usage_chunk: bool) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._wants_logprobs = wants_logprobs
        self._wants_usage_chunk = wants_usage_chunk

    @abstractmethod
    def reply_fields(self, reply: Message) -> Json:
        """The fields of a choice that hold a whole reply."""

    @abstractmethod
    def delta_fields(self, event: Delta | None) -> Json:
        """The fields of a choice that hold one event. None is for a chunk that adds nothing."""

    @abstractmethod
    def format_logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        """A choice's `logprobs` for the reply's next tokens."""

    def whole(self, events: list[Delta], done: Done) -> Json:
        logprobs = None
        if self._wants_logprobs:
            logprobs = self.format_logprobs(_all_logprobs(events))
        choice = _choice(self.reply_fields(done.reply), logprobs, _finish_reason(done))
        return {**self._head, "object": self.whole_object, "choices": [choice], **_totals(done)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield from ()

    def heartbeat(self) -> Iterator[str]:
        yield self.delta_frame(self.delta_fields(None))

    def event(self, event: Delta | Done) -> Iterator[str]:
        if isinstance(event, Done):
            yield from self._closing(event)
        elif isinstance(event, Scores):
            yield self.delta_frame(self.delta_fields(None), self.format_logprobs(event.logprobs))
        elif not isinstance(event, _UNSENT_EVENTS):
            yield self.delta_frame(self.delta_fields(event))

    def failure(self, error: Exception) -> Iterator[str]:
        yield frame(openai_error_body(error, self.prompt_field))

    def delta_frame(self, fields: Json, logprobs: Json | None = None) -> str:
        return frame(self._chunk([_choice(fields, logprobs, finish_reason=None)]))

    def _closing(self, done: Done) -> Iterator[str]:
        choice = _choice(self.delta_fields(None), logprobs=None, finish_reason=_finish_reason(done))
        if self._wants_usage_chunk:
            yield frame(self._chunk([choice]))
            yield frame(self._chunk([]) | _totals(done))
        else:
            yield frame(self._chunk([choice]) | _totals(done))
        yield "data: [DONE]\n\n"

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}


def token_text(logprob: Logprob) -> str:
    """A token may hold only a part of a character, whose bytes are then shown as escapes."""
    return logprob.piece.decode(errors="backslashreplace")


def _choice(fields: Json, logprobs: Json | None, finish_reason: str | None) -> Json:
    return {"index": 0, **fields, "logprobs": logprobs, "finish_reason": finish_reason}


def _finish_reason(done: Done) -> str:
    if done.truncated:
        return "length"
    if done.ending == "tool_calls":
        return "tool_calls"
    return "stop"


def _all_logprobs(events: list[Delta]) -> list[Logprob]:
    logprobs: list[Logprob] = []
    for event in events:
        if isinstance(event, Scores):
            logprobs.extend(event.logprobs)
    return logprobs


def _totals(done: Done) -> Json:
    usage = {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.reply_tokens,
        "total_tokens": done.prompt_tokens + done.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
    }
    return {"usage": usage, "twinkv": done.report}
