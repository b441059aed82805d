"""What Messages and Responses share: a reply streamed as blocks that open, grow and close."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ..events import CallArguments, CallEnd, Delta, Done, Reasoning, Text
from ..replies.blocks import Block, Blocks


class BlockWriter(ABC):
    def __init__(self) -> None:
        self.blocks = Blocks()
        self._closed = 0

    @abstractmethod
    def open_block(self, index: int, block: Block) -> Iterator[str]: ...

    @abstractmethod
    def grow_block(self, index: int, block: Block, text: str) -> Iterator[str]: ...

    @abstractmethod
    def close_block(self, index: int, block: Block, done: Done | None) -> Iterator[str]:
        """`done` is given for the block that was open when the reply ended."""

    @abstractmethod
    def closing(self, done: Done) -> Iterator[str]: ...

    def gather(self, events: list[Delta]) -> None:
        """For a whole response, in which a broken call is just its text."""
        for event in events:
            self.blocks.add(event)
        self.blocks = Blocks(block for block in self.blocks if not block.broken)

    def event(self, event: Delta | Done) -> Iterator[str]:
        count = len(self.blocks)
        if isinstance(event, Done):
            yield from self._close(count, event)
            yield from self.closing(event)
            return
        self.blocks.add(event)
        if len(self.blocks) > count:
            yield from self._close(count)
            yield from self.open_block(count, self.blocks[count])
        if isinstance(event, Reasoning | Text | CallArguments):
            yield from self.grow_block(len(self.blocks) - 1, self.blocks[-1], event.text)
        elif isinstance(event, CallEnd):
            yield from self._close(count)

    def _close(self, count: int, done: Done | None = None) -> Iterator[str]:
        # Agents run a call when its block closes, so a broken one never does.
        if self._closed < count and not self.blocks[count - 1].broken:
            yield from self.close_block(count - 1, self.blocks[count - 1], done)
        self._closed = count
