"""A reply's events, gathered into its blocks of reasoning, text and calls."""

from dataclasses import dataclass, field
from typing import Literal

from twinkv_common.history.conversation import Message, ToolCall

from ..events import CallArguments, CallBroken, CallEnd, CallStart, Delta, Reasoning, Text


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    whole: bool = False  # a call that has ended well
    broken: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Blocks(list[Block]):
    def add(self, event: Delta) -> None:
        if isinstance(event, CallStart):
            self.append(Block("call", event.id, event.name))
        elif isinstance(event, CallEnd):
            self[-1].whole = True
        elif isinstance(event, CallBroken):
            self[-1].broken = True
        elif isinstance(event, CallArguments):
            self[-1].parts.append(event.text)
        elif isinstance(event, Reasoning | Text):
            block = Block("text" if isinstance(event, Text) else "reasoning")
            if not self or self[-1].kind != block.kind:
                self.append(block)
            self[-1].parts.append(event.text)

    def message(self, signature: str = "") -> Message:
        text, reasoning = (
            "".join(b.text for b in self if b.kind == kind) for kind in ("text", "reasoning")
        )
        calls = (
            ToolCall(b.call_id, b.name, b.text) for b in self if b.kind == "call" and not b.broken
        )
        return Message("assistant", text, reasoning, tuple(calls), signature=signature)
