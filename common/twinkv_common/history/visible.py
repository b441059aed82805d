"""The visible form of a conversation: the part that a client replays faithfully.

Clients drop spans and reasoning, rename call ids and respell JSON. The visible form leaves all that
out, so a hash chain over it has the same keys on every turn. The keys name files of the disk cache,
so what goes into them must never change.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

from .conversation import Conversation, Message, ToolCall
from .spans import SpanScanner, Split

# For each tool's name, the canonical JSON of each parameter's default, where it has one.
_Defaults = dict[str, dict[str, str]]

_canonical_json = json.JSONEncoder(sort_keys=True).encode


@dataclass(frozen=True)
class Link:
    """One link of the hash chain: a message, with any span-only messages that follow it."""

    key: bytes  # a hash of every visible form up to and including this one
    index: int | None = None  # in `Conversation.messages`; None for the links that root the chain
    is_reply: bool = False
    droppable_digests: tuple[bytes, ...] = ()  # of the message's spans, or of a reply's reasoning
    trailing_digests: tuple[bytes, ...] = ()  # of the spans of the span-only messages
    # The digest of the exact text, if it has no span that could explain a change of whitespace.
    verbatim: bytes | None = None
    echoes: frozenset[str] = frozenset()  # a reply's call ids and signature
    origin: str = ""  # as in `Message`


def chain(conversation: Conversation, scanner: SpanScanner) -> list[Link]:
    """A link for the owner, one for the tools and options, then one per visible message."""
    owner_key = _digest(conversation.tenant, conversation.id)
    setup = _canonical_json([list(conversation.tools), conversation.template_options])
    links = [Link(owner_key), Link(_digest(owner_key.hex(), setup))]
    defaults = _parameter_defaults(conversation.callable_tools)
    call_ids: list[str] = []  # of the latest reply
    for index, message in enumerate(conversation.messages):
        previous = links[-1]
        if message.role == "assistant":
            links.append(_reply_link(previous, message, index, defaults))
            call_ids = [call.id for call in message.calls]
            continue
        split = scanner.split(message.text)
        if _is_span_only(message, split):
            trailing = previous.trailing_digests + _span_digests(message, split)
            links[-1] = replace(previous, trailing_digests=trailing)
        else:
            links.append(_input_link(previous, message, index, split, call_ids))
    return links


def conversation_key(conversation: Conversation, links: Sequence[Link]) -> bytes:
    """A key that is the same on every turn.

    It comes from the client's id if there is one, else from the chain to the first user message.
    """
    if conversation.id:
        return links[0].key
    for link in links:
        if link.index is not None and conversation.messages[link.index].role == "user":
            return link.key
    return links[-1].key


def reply_link(
    previous: Link, reply: Message, index: int, tools: Sequence[Mapping[str, Any]]
) -> Link:
    """The link of an assistant message."""
    return _reply_link(previous, reply, index, _parameter_defaults(tools))


def _reply_link(previous: Link, reply: Message, index: int, defaults: _Defaults) -> Link:
    visible = [reply.role, reply.text.strip()]
    echoes = {reply.signature}
    for call in reply.calls:
        visible += [call.name, _canonical_arguments(call, defaults.get(call.name, {}))]
        echoes.add(call.id)
    echoes.discard("")
    reasoning = reply.reasoning.strip()
    return Link(
        key=_digest(previous.key.hex(), *visible),
        index=index,
        is_reply=True,
        droppable_digests=(_digest(reasoning),) if reasoning else (),
        echoes=frozenset(echoes),
        origin=reply.origin,
    )


def _input_link(
    previous: Link, message: Message, index: int, split: Split, call_ids: list[str]
) -> Link:
    """The link of a system, user or tool message."""
    # Clients rename call ids, so a result is known by the position of its call.
    call_position = None
    if message.call_id in call_ids:
        call_position = call_ids.index(message.call_id)
    return Link(
        key=_digest(previous.key.hex(), message.role, str(call_position), split.visible),
        index=index,
        droppable_digests=_span_digests(message, split),
        verbatim=None if split.spans else _digest(message.text),
        origin=message.origin,
    )


def _is_span_only(message: Message, split: Split) -> bool:
    # A tool message answers a call even when it has no visible text.
    return bool(split.spans) and not split.visible and message.role != "tool"


def _span_digests(message: Message, split: Split) -> tuple[bytes, ...]:
    role = message.role
    if role == "tool":
        # Clients move a span between a tool result and the user text that follows it.
        role = "user"
    return tuple(_digest(role, span) for span in split.spans)


def _canonical_arguments(call: ToolCall, defaults: dict[str, str]) -> str:
    """One spelling of a call's arguments, without the defaults that some clients fill in."""
    try:
        arguments = json.loads(call.arguments or "{}")
        if isinstance(arguments, dict):
            for name, default in defaults.items():
                # The comparison is of JSON, because in Python 0 equals False.
                if name in arguments and _canonical_json(arguments[name]) == default:
                    del arguments[name]
        return _canonical_json(arguments)
    except (ValueError, RecursionError):
        return call.arguments


def _parameter_defaults(tools: Sequence[Mapping[str, Any]]) -> _Defaults:
    """Of two tools with one name, the first counts."""
    defaults: _Defaults = {}
    for tool in tools:
        tool_name = _get_nested(tool, "function", "name")
        if not isinstance(tool_name, str) or tool_name in defaults:
            continue
        defaults[tool_name] = {}
        schemas = _get_nested(tool, "function", "parameters", "properties")
        if not isinstance(schemas, Mapping):
            continue
        for name, schema in schemas.items():
            default = _get_nested(schema, "default")
            if default is not None:
                defaults[tool_name][name] = _canonical_json(default)
    return defaults


def _get_nested(value: Any, *keys: str) -> Any:
    """`value[a][b]...`, or None. Tools come from the client, so they may have any shape."""
    for key in keys:
        if not isinstance(value, Mapping):
            return None
        value = value.get(key)
    return value


def _digest(*parts: str) -> bytes:
    """Each part's length is hashed too, so that text cannot move from one part to the next."""
    digest = blake2b(digest_size=16)
    for part in parts:
        data = part.encode()
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return digest.digest()
