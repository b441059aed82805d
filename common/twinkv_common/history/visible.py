"""The visible form of a conversation: the part that a client replays faithfully."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

from .conversation import Conversation, Message, ToolCall
from .spans import SpanScanner, Split


@dataclass(frozen=True)
class Link:
    """One link of the hash chain: a message, with the messages of spans alone that follow it."""

    key: bytes  # covers every visible form up to and including this one
    index: int | None = None  # in `Conversation.messages`; None for the links that root the chain
    is_reply: bool = False
    droppable_digests: tuple[bytes, ...] = ()  # digests of what may be dropped: spans, or reasoning
    trailing_digests: tuple[bytes, ...] = ()  # the same, from the messages of spans alone
    verbatim: bytes | None = None  # digest of a text with no span, so no whitespace to excuse
    echoes: frozenset[str] = frozenset()  # a reply's call ids and signature
    origin: str = ""


def chain(conversation: Conversation, scanner: SpanScanner) -> list[Link]:
    """A link for the owner, one for the tools and options, then one per visible message."""
    owner = _digest(conversation.tenant, conversation.id)
    setup = _canonical([list(conversation.tools), conversation.template_options])
    links = [Link(owner), Link(_digest(owner.hex(), setup))]
    call_ids: tuple[str, ...] = ()
    for index, message in enumerate(conversation.messages):
        if message.role == "assistant":
            links.append(reply_link(links[-1], message, index, conversation.tools))
            call_ids = tuple(call.id for call in message.calls)
            continue
        split = scanner.split(message.text)
        # Clients move a span between a tool result and the user text that follows it.
        voice = "system" if message.role == "system" else "user"
        droppable_digests = tuple(_digest(voice, span) for span in split.spans)
        if _is_spans_alone(message, split):
            links[-1] = replace(
                links[-1], trailing_digests=links[-1].trailing_digests + droppable_digests
            )
            continue
        # Clients rename call ids, so a result is known by the place of its call.
        answers = call_ids.index(message.call_id) if message.call_id in call_ids else None
        key = _digest(links[-1].key.hex(), message.role, str(answers), split.visible)
        verbatim = None if droppable_digests else _digest(message.text)
        links.append(
            Link(
                key,
                index,
                droppable_digests=droppable_digests,
                verbatim=verbatim,
                origin=message.origin,
            )
        )
    return links


def conversation_key(conversation: Conversation, links: Sequence[Link]) -> bytes:
    """The same on every turn: the client's id, else the chain through the first user message."""
    if conversation.id:
        return links[0].key
    opening = (
        n for n in links if n.index is not None and conversation.messages[n.index].role == "user"
    )
    return next(opening, links[-1]).key


def reply_link(
    previous: Link, reply: Message, index: int, tools: Sequence[Mapping[str, Any]]
) -> Link:
    calls = [part for call in reply.calls for part in (call.name, _arguments(call, tools))]
    reasoning = reply.reasoning.strip()
    return Link(
        _digest(previous.key.hex(), reply.role, reply.text.strip(), *calls),
        index,
        is_reply=True,
        droppable_digests=(_digest(reasoning),) if reasoning else (),
        echoes=frozenset({reply.signature, *(call.id for call in reply.calls)} - {""}),
        origin=reply.origin,
    )


def _is_spans_alone(message: Message, split: Split) -> bool:
    # A tool message answers a call even when it has no visible text.
    return bool(split.spans) and not split.visible and message.role != "tool"


def _arguments(call: ToolCall, tools: Sequence[Mapping[str, Any]]) -> str:
    """As a JSON value, less the schema's defaults, which some clients fill in on replay."""
    try:
        given = json.loads(call.arguments or "{}")
        if isinstance(given, dict):
            functions = (_field(tool, "function") for tool in tools)
            own = next((f for f in functions if _field(f, "name") == call.name), None)
            for key, value in list(given.items()):
                default = _field(own, "parameters", "properties", key, "default")
                if default is not None and _canonical(default) == _canonical(value):
                    del given[key]
        return _canonical(given)
    except (ValueError, RecursionError):
        return call.arguments


def _field(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _digest(*parts: str) -> bytes:
    digest = blake2b(digest_size=16)
    for part in parts:
        data = part.encode()
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return digest.digest()
