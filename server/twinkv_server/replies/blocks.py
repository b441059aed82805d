"""A reply's events, gathered into its blocks of reasoning, text and calls."""

from dataclasses import dataclass, field
from typing import Literal

from twinkv_common.history.conversation import Message, ToolCall

from ..events import CallArguments, CallBroken, CallEnd, CallStart, Delta, Reasoning, Text

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """One run of reasoning or of text, or one call, whose text is its arguments as JSON.

    A call that is neither whole nor broken is still arriving, or was truncated by a limit.
    """

    kind: BlockKind
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    complete: bool = False  # The call has ended, and is valid.
    broken: bool = False  # The call has turned out malformed, and follows as text.

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Blocks(list[Block]):
    """The blocks of one reply, in order. The event loop adds to it as events arrive."""

    def add(self, event: Delta) -> None:
        if isinstance(event, Text):
            self._add_text("text", event.text)
        elif isinstance(event, Reasoning):
            self._add_text("reasoning", event.text)
        elif isinstance(event, CallStart):
            self.append(Block("call", call_id=event.id, name=event.name))
        elif isinstance(event, CallArguments):
            self[-1].parts.append(event.text)
        elif isinstance(event, CallEnd):
            self[-1].complete = True
        elif isinstance(event, CallBroken):
            self[-1].broken = True

    def message(self, signature: str = "") -> Message:
        """The reply as the assistant message that a client would send back."""
        calls = tuple(
            ToolCall(id=block.call_id, name=block.name, arguments=block.text)
            for block in self
            if block.kind == "call" and not block.broken
        )
        return Message(
            role="assistant",
            text=self._joined("text"),
            reasoning=self._joined("reasoning"),
            calls=calls,
            signature=signature,
        )

    def _add_text(self, kind: BlockKind, text: str) -> None:
        if not self or self[-1].kind != kind:
            self.append(Block(kind))
        self[-1].parts.append(text)

    def _joined(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self if block.kind == kind)
