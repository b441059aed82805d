"""Reshapes a history that a template would refuse or misread. An agent would replay it for ever."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from twinkv_common.history.conversation import Message

from .traits import Plain, Traits

_TOOL_GUIDE = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def pair_results(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Templates pair results with calls by their order. A result with no call becomes user text."""
    paired: list[Message] = []
    ids: list[str] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            ids = [call.id for message in run for call in message.calls]
        elif role == "tool":
            places = {"": 0} if ids else {}  # a client that names no call keeps its own order
            places |= {call_id: place for place, call_id in enumerate(ids)}
            run.sort(key=lambda message: places.get(message.call_id, len(ids)))
            run = [
                m if m.call_id in places else replace(m, role="user", call_id=m.call_id or "?")
                for m in run
            ]
        paired += run
    return tuple(paired)


def fit(messages: list[Plain], tools: list[Plain], traits: Traits) -> list[Plain]:
    messages = [m for m in messages if m["role"] != "assistant" or m["content"] or len(m) > 2]
    head = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(head) :]
    if not traits.dialect:
        rest = list(map(_as_hermes_text, rest))
        if tools:
            listing = "\n".join(_json(tool["function"]) for tool in tools)
            head = [_joined([*head, {"content": _TOOL_GUIDE.format(tools=listing)}])]
    elif traits.dialect.separator is None:
        rest = [one for message in rest for one in _one_call_each(message)]
    if not traits.takes_late_system:
        # It stays in place, since moving it to the head would shift every token.
        rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
        head = [_joined(head)] if head else []
    if not rest or rest[0]["role"] == "assistant":
        rest.insert(0, {"role": "user", "content": ""})
    return head + rest


def _joined(messages: list[Plain]) -> Plain:
    return {"role": "system", "content": "\n\n".join(message["content"] for message in messages)}


def _as_hermes_text(message: Plain) -> Plain:
    if message["role"] == "tool":
        return {
            "role": "user",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>",
        }
    calls = [
        f"<tool_call>\n{_json(c['function'])}\n</tool_call>" for c in message.get("tool_calls", ())
    ]
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _one_call_each(message: Plain) -> list[Plain]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
