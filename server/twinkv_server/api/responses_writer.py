"""OpenAI's `/v1/responses`: the response and its stream."""

import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from twinkv_common.history.conversation import Message

from ..events import Delta, Done, GenerationRequest
from ..replies.blocks import Block
from .items import BlockWriter
from .memory import Memory
from .openai import error_body
from .wire import Json, frame

_MISSES = {
    "conversation": "prompt_cache_key_changed",
    "tools": "tools_changed",
    "thinking": "reasoning_effort_changed",
    "system": "input_changed",
    "messages": "input_changed",
}


class ToolKind(NamedTuple):
    custom: bool
    name: str
    namespace: str | None


@dataclass(frozen=True)
class Echo:
    """What the response needs to know of its request."""

    settings: Json
    tools: Mapping[str, ToolKind]  # by the name that the model sees
    as_summary: bool  # clients that ask for a summary show only that, so the reasoning goes there
    stored_history: tuple[Message, ...] | None
    compared: str | None


class ResponsesWriter(BlockWriter):
    def __init__(self, ask: GenerationRequest, memory: Memory, echo: Echo) -> None:
        super().__init__()
        self._ask, self._memory, self._echo = ask, memory, echo
        self._token, self._created = secrets.token_hex(12), int(time.time())
        self._numbers = count()
        self._free_text = _FreeText()

    def whole(self, events: list[Delta], done: Done) -> Json:
        self.gather(events)
        return self._final(done)

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.heartbeat()

    def heartbeat(self) -> Iterator[str]:
        # Codex does not count a comment as a sign of life.
        yield self._event("in_progress", response=self._response("in_progress"))

    def open_block(self, index: int, block: Block) -> Iterator[str]:
        self._free_text = _FreeText()
        yield self._event(
            "output_item.added", output_index=index, item=self._item(index, "in_progress")
        )
        if block.kind != "call":
            _, part_event, part_type = self._names(block)
            yield self._inner(f"{part_event}.added", index, part=_part(part_type, ""))

    def grow_block(self, index: int, block: Block, text: str) -> Iterator[str]:
        if self._is_custom(block):
            text = self._free_text.feed(text)
        if text:
            yield self._inner(f"{self._names(block)[0]}.delta", index, delta=text)

    def close_block(self, index: int, block: Block, done: Done | None) -> Iterator[str]:
        item = self._item(index, self._status(index, done))
        text_event, part_event, part_type = self._names(block)
        if block.kind != "call":
            yield self._inner(f"{text_event}.done", index, text=block.text)
            yield self._inner(f"{part_event}.done", index, part=_part(part_type, block.text))
        elif not block.whole and self._is_custom(block):
            return  # half a patch looks like a patch, and an agent runs an item that is done
        else:
            key = "input" if self._is_custom(block) else "arguments"
            yield self._inner(f"{text_event}.done", index, name=item["name"], **{key: item[key]})
        yield self._event("output_item.done", output_index=index, item=item)

    def closing(self, done: Done) -> Iterator[str]:
        response = self._final(done)
        yield self._event(response["status"], response=response, twinkv=done.report)

    def failure(self, error: Exception) -> Iterator[str]:
        details = error_body(error, "input")["error"]
        details["code"] = details["code"] or "server_error"
        yield self._event("failed", response=self._response("failed") | {"error": details})

    def _response(self, status: str) -> Json:
        head = {
            "id": f"resp_{self._memory.id_prefix}{self._token}",
            "object": "response",
            "created_at": self._created,
        }
        empty: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**head, "status": status, **self._echo.settings, **empty}

    def _final(self, done: Done) -> Json:
        response = self._response("incomplete" if done.cut else "completed")
        history = self._echo.stored_history
        self._memory.remember(response["id"], self._ask, done, history and (*history, done.reply))
        return response | {
            "output": [self._item(n, self._status(n, done)) for n in range(len(self.blocks))],
            "incomplete_details": {"reason": "max_output_tokens"} if done.cut else None,
            "usage": {
                "input_tokens": done.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": done.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": done.reply_tokens,
                "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
                "total_tokens": done.prompt_tokens + done.reply_tokens,
            },
            "prompt_cache_diagnostics": self._diagnostics(done),
            "twinkv": done.report,
        }

    def _diagnostics(self, done: Done) -> Json | None:
        if not self._echo.compared:
            return None
        if not (previous := self._memory.summary(self._echo.compared)):
            return {"type": "comparison_response_not_found"}
        if not (miss := previous.miss(self._ask, done)):
            return {"type": "cache_hit"}
        if not miss.cause:
            return {"type": "unavailable"}
        return {
            "type": "cache_miss",
            "reason": _MISSES[miss.cause],
            "cache_missed_tokens": miss.tokens,
        }

    def _status(self, index: int, done: Done | None) -> str:
        cut = done and done.cut and index == len(self.blocks) - 1 and not self.blocks[index].whole
        return "incomplete" if cut else "completed"

    def _item(self, index: int, status: str) -> Json:
        block = self.blocks[index]
        text = "" if status == "in_progress" else block.text
        item: Json = {"id": self._item_id(index), "status": status}
        if block.kind == "call":
            custom, name, namespace = self._echo.tools[block.name]
            item |= {"call_id": block.call_id, "name": name}
            item |= {"namespace": namespace} if namespace else {}
            if custom:
                return item | {"type": "custom_tool_call", "input": _FreeText().feed(text)}
            return item | {"type": "function_call", "arguments": text}
        parts = [_part(self._names(block)[2], text)] if text else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        item |= {"type": "reasoning", "encrypted_content": self._ask.signature}
        return item | (
            {"summary": parts} if self._echo.as_summary else {"summary": [], "content": parts}
        )

    def _item_id(self, index: int) -> str:
        block = self.blocks[index]
        if block.kind == "reasoning":
            return self._ask.signature
        prefix = "msg" if block.kind == "text" else "ctc" if self._is_custom(block) else "fc"
        return f"{prefix}_{self._token}{index:02x}"

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._echo.tools[block.name].custom

    def _names(self, block: Block) -> tuple[str, str, str]:
        """The names of a block's text events and part events, and its part's type."""
        if block.kind == "call":
            return (
                "custom_tool_call_input" if self._is_custom(block) else "function_call_arguments",
                "",
                "",
            )
        if block.kind == "text":
            return "output_text", "content_part", "output_text"
        if self._echo.as_summary:
            return "reasoning_summary_text", "reasoning_summary_part", "summary_text"
        return "reasoning_text", "content_part", "reasoning_text"

    def _inner(self, kind: str, index: int, **fields: Any) -> str:
        if self.blocks[index].kind != "call":
            fields["summary_index" if "summary" in kind else "content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._item_id(index), output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        kind = f"response.{kind}"
        return frame({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _part(kind: str, text: str) -> Json:
    return {"type": kind, "text": text} | ({"annotations": []} if kind == "output_text" else {})


class _FreeText:
    """A custom tool's text, decoded from `{"input": "..."}` as that arrives."""

    _HEAD = re.compile(r'(?<!\\)"input"\s*:\s*"')
    _WHOLE = re.compile(r'(?i)(?:[^"\\]+|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*+')

    def __init__(self) -> None:
        self._held, self._inside = "", False

    def feed(self, text: str) -> str:
        if self._inside and self._held.startswith('"'):
            return ""
        self._held += text
        if not self._inside and (head := self._HEAD.search(self._held)):
            self._held, self._inside = self._held[head.end() :], True
        whole = self._WHOLE.match(self._held) if self._inside else None
        if not whole:
            return ""
        self._held = self._held[whole.end() :]
        try:
            return str(json.loads(f'"{whole[0]}"'))
        except ValueError:  # a bad escape, for which the call will be found broken
            return ""
