"""What an API asks of the service, and the one stream of events that it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from twinkv_common.conversation import Conversation

Ending = Literal["end_of_turn", "stop_string", "length"]


@dataclass(frozen=True)
class Ask:
    prompt: Conversation | str | list[int]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the `Sampling` fields that were set
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Logprob:
    piece: bytes
    value: float
    alternatives: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class Text:
    text: str
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class Done:
    ending: Ending
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    report: Mapping[str, Any]  # the `twinkv` field


@dataclass(frozen=True)
class Failed:
    message: str


Event = Text | Done | Failed  # a stream ends with one of the last two
