"""Anthropic's `/v1/messages`: the response, its stream and its errors."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from twinkv_common.errors import ContextOverflowError, RequestError

from ..events import Delta, Done, Ending, GenerationRequest
from ..replies.blocks import Block
from .items import BlockWriter
from .memory import Memory
from .wire import Json, frame

_STOP_REASONS: dict[Ending, str] = {
    "end_of_turn": "end_turn",
    "tool_calls": "tool_use",
    "stop_string": "stop_sequence",
    "max_tokens": "max_tokens",
    "context_full": "model_context_window_exceeded",
}
_REFUSALS = {
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_MISSES = {
    "tools": "tools_changed",
    "system": "system_changed",
    "thinking": "system_changed",  # templates write these settings into the system text
    "messages": "messages_changed",
    "conversation": "messages_changed",
}


def error_body(error: Exception) -> Json:
    message = str(error)
    if isinstance(error, ContextOverflowError):  # agents recognise this wording, and compact
        message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum"
    kind = "api_error"
    if isinstance(error, RequestError):
        kind = _REFUSALS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter(BlockWriter):
    def __init__(
        self, model: str, ask: GenerationRequest, memory: Memory, compared: str | None
    ) -> None:
        super().__init__()
        self._ask, self._memory, self._compared = ask, memory, compared
        self._id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": self._id, "type": "message", "role": "assistant", "model": model}

    def whole(self, events: list[Delta], done: Done) -> Json:
        self.gather(events)
        content = [self._content(block, block.text) for block in self.blocks]
        return {**self._head, "content": content, **_stop(done), **self._totals(done)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        # How much is cached is known only once the request runs, so the last delta corrects this.
        usage = _usage(prompt_tokens, 0, 0)
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None}
        yield _event("message_start", message=message | {"usage": usage})

    def heartbeat(self) -> Iterator[str]:
        yield _event("ping")

    def open_block(self, index: int, block: Block) -> Iterator[str]:
        yield _event("content_block_start", index=index, content_block=self._content(block, ""))

    def grow_block(self, index: int, block: Block, text: str) -> Iterator[str]:
        kind, key = _DELTAS[block.kind]
        yield _event("content_block_delta", index=index, delta={"type": kind, key: text})

    def close_block(self, index: int, block: Block, done: Done | None) -> Iterator[str]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._ask.signature}
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)

    def closing(self, done: Done) -> Iterator[str]:
        yield _event("message_delta", delta=_stop(done), **self._totals(done))
        yield _event("message_stop")

    def failure(self, error: Exception) -> Iterator[str]:
        yield frame(error_body(error), "error")

    def _content(self, block: Block, text: str) -> Json:
        if block.kind == "call":
            arguments = json.loads(text) if text and block.whole else {}
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": text and self._ask.signature}
        return {"type": "text", "text": text}

    def _totals(self, done: Done) -> Json:
        self._memory.remember(self._id, self._ask, done)
        usage = _usage(done.prompt_tokens, done.cached_tokens, done.reply_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": done.reasoning_tokens}
        return {"usage": usage, "diagnostics": self._diagnostics(done), "twinkv": done.report}

    def _diagnostics(self, done: Done) -> Json | None:
        if not self._compared:
            return None
        reason: Json = {"type": "previous_message_not_found"}
        if previous := self._memory.summary(self._compared):
            if not (miss := previous.miss(self._ask, done)):
                return None
            reason = {"type": "unavailable"}
            if miss.cause:
                reason = {"type": _MISSES[miss.cause], "cache_missed_input_tokens": miss.tokens}
        return {"cache_miss_reason": reason}


def _usage(prompt: int, cached: int, reply: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply,
    }


def _stop(done: Done) -> Json:
    return {"stop_reason": _STOP_REASONS[done.ending], "stop_sequence": done.stop_string}


def _event(kind: str, **fields: Any) -> str:
    return frame({"type": kind, **fields}, kind)
