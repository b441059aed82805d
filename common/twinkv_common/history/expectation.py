"""The transcript that a client is likely to send once its user has typed the next task."""

from dataclasses import replace
from itertools import accumulate

from .conversation import Conversation, Message
from .spans import SpanScanner


def next_request(conversation: Conversation, reply: Message, scanner: SpanScanner) -> Conversation:
    """It ends in a user message of unknown text."""
    messages = conversation.messages
    splits = [scanner.split(m.text if m.role != "assistant" else "") for m in messages]
    turns = list(accumulate(message.role == "assistant" for message in messages))
    with_spans = sorted({turn for turn, split in zip(turns, splits, strict=True) if split.spans})
    # The newest spans go. One older may be a fixture, but more show a client that keeps them all.
    dropped = with_spans[-1:] if len(with_spans) <= 2 else []
    keeps_reasoning = any(message.reasoning for message in messages)
    expected = []
    for message, split, turn in zip(messages, splits, turns, strict=True):
        if turn not in dropped or not split.spans:
            expected.append(message)
        elif split.visible or message.role == "tool":
            expected.append(replace(message, text=split.visible))
    expected += [reply if keeps_reasoning else replace(reply, reasoning=""), Message("user", "?")]
    return replace(conversation, messages=tuple(expected), prefill="")
