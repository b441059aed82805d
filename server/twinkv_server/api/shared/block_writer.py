"""The base of the writers for Messages and Responses."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ...events import CallArguments, CallEnd, Delta, Done, Reasoning, Text
from ...replies.blocks import Block, Blocks

_EVENTS_WITH_TEXT = (Text, Reasoning, CallArguments)


class BlockWriter(ABC):
    """Provides `Writer.event` for an API that streams blocks which open, grow and close.

    A block is a run of reasoning, a run of text or one call. At most one is open at a time.
    """

    def __init__(self) -> None:
        self.blocks = Blocks()
        self._open_index: int | None = None

    @abstractmethod
    def open_block(self, index: int, block: Block) -> Iterator[str]:
        """The frames that announce a block, without its text."""

    @abstractmethod
    def grow_block(self, index: int, block: Block, text: str) -> Iterator[str]:
        """The frames that add text to the open block."""

    @abstractmethod
    def close_block(self, index: int, block: Block, done: Done | None) -> Iterator[str]:
        """The frames that end the open block. `done` is given if the reply ends with it."""

    @abstractmethod
    def closing(self, done: Done) -> Iterator[str]:
        """The frames that end the stream, after the last block has closed."""

    def collect_blocks(self, events: list[Delta]) -> None:
        """Fill `blocks` for a whole response, in which a broken call appears only as text."""
        for event in events:
            self.blocks.add(event)
        self.blocks = Blocks(block for block in self.blocks if not block.broken)

    def event(self, event: Delta | Done) -> Iterator[str]:
        if isinstance(event, Done):
            yield from self._close_open_block(event)
            yield from self.closing(event)
            return

        count_before = len(self.blocks)
        self.blocks.add(event)
        index = len(self.blocks) - 1
        if len(self.blocks) > count_before:
            yield from self._close_open_block()
            self._open_index = index
            yield from self.open_block(index, self.blocks[index])
        if isinstance(event, _EVENTS_WITH_TEXT):
            yield from self.grow_block(index, self.blocks[index], event.text)
        elif isinstance(event, CallEnd):
            yield from self._close_open_block()

    def _close_open_block(self, done: Done | None = None) -> Iterator[str]:
        index = self._open_index
        self._open_index = None
        # Agents run a call when its block closes, so the block of a broken call never closes.
        if index is not None and not self.blocks[index].broken:
            yield from self.close_block(index, self.blocks[index], done)
