"""Writes a Responses response, stream or error. `output_items.py` words each item in it."""

import itertools
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...events import Delta, Done, GenerationRequest
from ...json_input import Json
from ...replies.blocks import Block
from ..memory import History, Memory
from ..shared.block_writer import BlockWriter
from ..shared.openai_errors import openai_error_body
from ..shared.sse import frame
from .output_items import (
    CustomCallItem,
    FunctionCallItem,
    ItemEvent,
    MessageItem,
    OutputItem,
    ReasoningItem,
    ReasoningSummaryItem,
    SearchCallItem,
)
from .tools import OfferedTool

_MISS_REASONS = {
    "conversation": "prompt_cache_key_changed",
    "tools": "tools_changed",
    "thinking": "reasoning_effort_changed",
    "system": "input_changed",
    "messages": "input_changed",
}


def error_body(error: Exception) -> Json:
    return openai_error_body(error, prompt_field="input")


@dataclass(frozen=True, kw_only=True)
class ResponseOptions:
    """What a response needs to know of its request, beyond the `GenerationRequest`."""

    echoed_fields: Json
    tools: Mapping[str, OfferedTool]  # by the name that the model sees
    reasoning_as_summary: bool  # a client that asks for a summary shows no other reasoning
    history: History
    store: bool  # whether to keep the history and the reply for `previous_response_id`
    compared_id: str | None  # the earlier response against which to explain a cache miss


class ResponsesWriter(BlockWriter):
    """The `Writer` of one response. See `Writer` for the threads that use it."""

    def __init__(
        self, request: GenerationRequest, memory: Memory, options: ResponseOptions
    ) -> None:
        super().__init__()
        self._request = request
        self._memory = memory
        self._options = options
        self._nonce = secrets.token_hex(12)  # in the ids of the response and its items
        self._id = f"resp_{memory.id_prefix}{self._nonce}"
        self._created_at = int(time.time())
        self._sequence_numbers = itertools.count()
        self._items: list[OutputItem] = []  # one for each block

    def whole(self, events: list[Delta], done: Done) -> Json:
        self.collect_blocks(events)
        self._items = [self._make_item(index, block) for index, block in enumerate(self.blocks)]
        self._remember(done)
        return self._final_response(done)

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield self._frame("created", {"response": self._empty_response("in_progress")})
        yield from self.heartbeat()

    def heartbeat(self) -> Iterator[str]:
        # This is a real event because Codex does not count an SSE comment as a sign of life.
        yield self._frame("in_progress", {"response": self._empty_response("in_progress")})

    def open_block(self, index: int, block: Block) -> Iterator[str]:
        item = self._make_item(index, block)
        self._items.append(item)
        yield self._frame("output_item.added", {"output_index": index, "item": item.opening_json()})
        for event in item.opening_events():
            yield self._item_frame(index, event)

    def grow_block(self, index: int, block: Block, text: str) -> Iterator[str]:
        for event in self._items[index].delta_events(text):
            yield self._item_frame(index, event)

    def close_block(self, index: int, block: Block, done: Done | None) -> Iterator[str]:
        item = self._items[index]
        if not item.may_close():
            return
        for event in item.closing_events():
            yield self._item_frame(index, event)
        final = self._final_item(item, done)
        yield self._frame("output_item.done", {"output_index": index, "item": final})

    def closing(self, done: Done) -> Iterator[str]:
        self._remember(done)
        response = self._final_response(done)
        yield self._frame(response["status"], {"response": response, "twinkv": done.report})

    def failure(self, error: Exception) -> Iterator[str]:
        details = error_body(error)["error"]
        if details["code"] is None:
            details["code"] = "server_error"
        response = self._empty_response("failed")
        response["error"] = details
        yield self._frame("failed", {"response": response})

    def _make_item(self, index: int, block: Block) -> OutputItem:
        suffix = f"{self._nonce}{index:02x}"
        if block.kind == "text":
            return MessageItem(f"msg_{suffix}", block)
        if block.kind == "reasoning":
            if self._options.reasoning_as_summary:
                return ReasoningSummaryItem(self._request.signature, block)
            return ReasoningItem(self._request.signature, block)
        tool = self._options.tools[block.name]
        if tool.kind == "tool_search":
            return SearchCallItem(f"tsc_{suffix}", block)
        if tool.kind == "custom":
            return CustomCallItem(f"ctc_{suffix}", block, tool)
        return FunctionCallItem(f"fc_{suffix}", block, tool)

    def _final_item(self, item: OutputItem, done: Done | None) -> Json:
        """A limit truncates only the last item, and not if that is a call which had just ended."""
        if done and done.truncated and item is self._items[-1] and not item.block.complete:
            return item.final_json("incomplete")
        return item.final_json("completed")

    def _remember(self, done: Done) -> None:
        history = None
        if self._options.store:
            earlier = self._options.history
            history = earlier._replace(messages=(*earlier.messages, done.reply))
        self._memory.remember(self._id, self._request, done, history)

    def _empty_response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            **self._options.echoed_fields,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }

    def _final_response(self, done: Done) -> Json:
        response = self._empty_response("completed")
        if done.truncated:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["output"] = [self._final_item(item, done) for item in self._items]
        response["usage"] = _usage(done)
        response["prompt_cache_diagnostics"] = self._diagnostics(done)
        response["twinkv"] = done.report
        return response

    def _diagnostics(self, done: Done) -> Json | None:
        if not self._options.compared_id:
            return None
        previous = self._memory.summary(self._options.compared_id)
        if previous is None:
            return {"type": "comparison_response_not_found"}
        miss = previous.miss(self._request, done)
        if miss is None:
            return {"type": "cache_hit"}
        if miss.cause is None:
            return {"type": "unavailable"}
        return {
            "type": "cache_miss",
            "reason": _MISS_REASONS[miss.cause],
            "cache_missed_tokens": miss.tokens,
        }

    def _item_frame(self, index: int, event: ItemEvent) -> str:
        fields = {"item_id": self._items[index].id, "output_index": index, **event.fields}
        return self._frame(event.type, fields)

    def _frame(self, name: str, fields: Json) -> str:
        event_type = f"response.{name}"
        data = {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}
        return frame(data, event=event_type)


def _usage(done: Done) -> Json:
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": done.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": done.prompt_tokens + done.reply_tokens,
    }
