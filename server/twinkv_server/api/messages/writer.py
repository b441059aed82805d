"""Writes a Messages response, stream or error."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from twinkv_common.errors import ContextOverflowError, RequestError

from ...events import Delta, Done, Ending, GenerationRequest
from ...json_input import Json
from ...replies.blocks import Block
from ..shared.block_writer import BlockWriter
from ..shared.sse import frame
from ..wire import ReadContext

_STOP_REASONS: dict[Ending, str] = {
    "end_of_turn": "end_turn",
    "tool_calls": "tool_use",
    "stop_string": "stop_sequence",
    "max_tokens": "max_tokens",
    "context_full": "model_context_window_exceeded",
}
_ERROR_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_MISS_REASONS = {
    "tools": "tools_changed",
    "system": "system_changed",
    "thinking": "system_changed",  # templates write the thinking settings into the system text
    "messages": "messages_changed",
    "conversation": "messages_changed",
}


def error_body(error: Exception) -> Json:
    error_type = "api_error"
    if isinstance(error, RequestError):
        error_type = _ERROR_TYPES_BY_STATUS.get(error.status, "invalid_request_error")
    message = str(error)
    if isinstance(error, ContextOverflowError):
        # Agents recognise this wording, and respond by compacting their history.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum"
    return {"type": "error", "error": {"type": error_type, "message": message}}


class MessagesWriter(BlockWriter):
    """The `Writer` of one message. See `Writer` for the threads that use it.

    `compared_id` names the earlier message against which the client wants a cache miss explained.
    """

    def __init__(
        self, request: GenerationRequest, context: ReadContext, compared_id: str | None
    ) -> None:
        super().__init__()
        self._request = request
        self._memory = context.memory
        self._compared_id = compared_id
        self._id = f"msg_{secrets.token_hex(12)}"
        self._head = {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": context.model,
        }

    def whole(self, events: list[Delta], done: Done) -> Json:
        self.collect_blocks(events)
        content = [self._content_block(block, block.text) for block in self.blocks]
        self._memory.remember(self._id, self._request, done)
        return {**self._head, "content": content, **_stop_fields(done), **self._totals(done)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            # The cached count is known only once the request runs, so `message_delta` corrects it.
            "usage": _usage(prompt_tokens=prompt_tokens, cached_tokens=0, reply_tokens=0),
        }
        yield _event_frame("message_start", message=message)

    def heartbeat(self) -> Iterator[str]:
        yield _event_frame("ping")

    def open_block(self, index: int, block: Block) -> Iterator[str]:
        empty = self._content_block(block, text="")
        yield _event_frame("content_block_start", index=index, content_block=empty)

    def grow_block(self, index: int, block: Block, text: str) -> Iterator[str]:
        if block.kind == "text":
            delta = {"type": "text_delta", "text": text}
        elif block.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "input_json_delta", "partial_json": text}
        yield _event_frame("content_block_delta", index=index, delta=delta)

    def close_block(self, index: int, block: Block, done: Done | None) -> Iterator[str]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._request.signature}
            yield _event_frame("content_block_delta", index=index, delta=delta)
        yield _event_frame("content_block_stop", index=index)

    def closing(self, done: Done) -> Iterator[str]:
        self._memory.remember(self._id, self._request, done)
        yield _event_frame("message_delta", delta=_stop_fields(done), **self._totals(done))
        yield _event_frame("message_stop")

    def failure(self, error: Exception) -> Iterator[str]:
        yield frame(error_body(error), event="error")

    def _content_block(self, block: Block, text: str) -> Json:
        """`text` is all of the block's text, or is empty for a block that is only opening."""
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            signature = self._request.signature if text else ""
            return {"type": "thinking", "thinking": text, "signature": signature}
        arguments = {}
        if text and block.complete:  # the arguments of a truncated call are not valid JSON
            arguments = json.loads(text)
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _totals(self, done: Done) -> Json:
        usage = _usage(
            prompt_tokens=done.prompt_tokens,
            cached_tokens=done.cached_tokens,
            reply_tokens=done.reply_tokens,
        )
        usage["output_tokens_details"] = {"thinking_tokens": done.reasoning_tokens}
        return {"usage": usage, "diagnostics": self._diagnostics(done), "twinkv": done.report}

    def _diagnostics(self, done: Done) -> Json | None:
        if not self._compared_id:
            return None
        previous = self._memory.summary(self._compared_id)
        if previous is None:
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        miss = previous.miss(self._request, done)
        if miss is None:
            return None
        if miss.cause is None:
            return {"cache_miss_reason": {"type": "unavailable"}}
        reason = {"type": _MISS_REASONS[miss.cause], "cache_missed_input_tokens": miss.tokens}
        return {"cache_miss_reason": reason}


def _usage(*, prompt_tokens: int, cached_tokens: int, reply_tokens: int) -> Json:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply_tokens,
    }


def _stop_fields(done: Done) -> Json:
    return {"stop_reason": _STOP_REASONS[done.ending], "stop_sequence": done.stop_string}


def _event_frame(event_type: str, **fields: Any) -> str:
    return frame({"type": event_type, **fields}, event=event_type)
