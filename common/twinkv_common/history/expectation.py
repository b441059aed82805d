"""Predicts the transcript that a client will send once its user has typed the next task."""

from dataclasses import replace

from .conversation import Conversation, Message
from .spans import SpanScanner

# Spans in one older turn may be there for good, but more show a client that never drops any.
_MAX_TURNS_WITH_SPANS = 2


def next_request(conversation: Conversation, reply: Message, scanner: SpanScanner) -> Conversation:
    """The likely next request. Its last message is a placeholder for the user's unknown text."""
    messages = list(conversation.messages)
    turns = _turns_with_spans(messages, scanner)
    if 0 < len(turns) <= _MAX_TURNS_WITH_SPANS:
        newest = turns[-1]
        messages[newest] = _without_spans(messages[newest], scanner)

    client_keeps_reasoning = any(message.reasoning for message in conversation.messages)
    if not client_keeps_reasoning:
        reply = replace(reply, reasoning="")
    return replace(conversation, messages=(*messages, reply, Message("user", "?")), prefill="")


def _turns_with_spans(messages: list[Message], scanner: SpanScanner) -> list[slice]:
    """The runs of messages between replies that hold a span."""
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    turns = []
    start = 0
    for end in [*replies, len(messages)]:
        if any(scanner.split(message.text).spans for message in messages[start:end]):
            turns.append(slice(start, end))
        start = end + 1
    return turns


def _without_spans(messages: list[Message], scanner: SpanScanner) -> list[Message]:
    """A span-only message goes too, unless it answers a call."""
    kept = []
    for message in messages:
        split = scanner.split(message.text)
        if not split.spans:
            kept.append(message)
        elif split.visible or message.role == "tool":
            kept.append(replace(message, text=split.visible))
    return kept
