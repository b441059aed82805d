"""What every wire API translates a request to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # the call that it answers; on user text, one that is not there
    signature: str = ""  # given out with a reply's reasoning, and echoed by some clients
    origin: str = field(default="", compare=False)  # its name in the request, if not `messages[n]`


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)
    tenant: str = ""
    id: str = ""  # the client's own name for the conversation, where it sends one
    prefill: str = ""  # the reply's first words, if the client gives them
