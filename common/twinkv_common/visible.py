"""The visible form of a conversation: the part that a client replays faithfully."""

import json
from dataclasses import dataclass, replace
from hashlib import blake2b

from .conversation import Conversation, Message
from .spans import SpanScanner, Split


@dataclass(frozen=True)
class Link:
    """One link of the hash chain: a message, with the messages of spans alone that follow it."""

    key: bytes  # covers every visible form up to and including this one
    index: int | None = None  # in `Conversation.messages`; None for the links that root the chain
    is_reply: bool = False
    asides: tuple[bytes, ...] = ()  # digests of what may be dropped: spans, or reasoning
    trailing: tuple[bytes, ...] = ()  # the same, from the messages of spans alone
    verbatim: bytes | None = None  # digest of a text with no span, so no whitespace to excuse
    call_ids: tuple[str, ...] = ()


def chain(conversation: Conversation, scanner: SpanScanner) -> list[Link]:
    """A link for the owner, one for the tools and options, then one per visible message."""
    owner = _digest(conversation.tenant, conversation.id)
    setup = _canonical([list(conversation.tools), conversation.template_options])
    links = [Link(owner), Link(_digest(owner.hex(), setup))]
    call_ids: tuple[str, ...] = ()
    for index, message in enumerate(conversation.messages):
        if message.role == "assistant":
            links.append(reply_link(links[-1], message, index))
            call_ids = links[-1].call_ids
            continue
        split = scanner.split(message.text)
        asides = tuple(_digest(message.role, span) for span in split.spans)
        if _is_spans_alone(message, split):
            links[-1] = replace(links[-1], trailing=links[-1].trailing + asides)
            continue
        # Clients rename call ids, so a result is known by the place of its call.
        answers = call_ids.index(message.call_id) if message.call_id in call_ids else None
        key = _digest(links[-1].key.hex(), message.role, str(answers), split.visible)
        verbatim = None if asides else _digest(message.text)
        links.append(Link(key, index, asides=asides, verbatim=verbatim))
    return links


def reply_link(previous: Link, reply: Message, index: int) -> Link:
    calls = [part for call in reply.calls for part in (call.name, _arguments(call.arguments))]
    reasoning = reply.reasoning.strip()
    return Link(
        _digest(previous.key.hex(), reply.role, reply.text.strip(), *calls),
        index,
        is_reply=True,
        asides=(_digest(reasoning),) if reasoning else (),
        call_ids=tuple(call.id for call in reply.calls),
    )


def _is_spans_alone(message: Message, split: Split) -> bool:
    # A tool message answers a call even when it has no visible text.
    return bool(split.spans) and not split.visible and message.role != "tool"


def _arguments(text: str) -> str:
    try:
        return _canonical(json.loads(text))
    except (ValueError, RecursionError):
        return text


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _digest(*parts: str) -> bytes:
    digest = blake2b(digest_size=16)
    for part in parts:
        data = part.encode()
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return digest.digest()
