"""Carries a reply's events from its generation to its response, several at a time if it is fast."""

import asyncio

from ..events import Done, Event, Failed

# A write costs more than all the rest of a token's handling, and holds the GIL that the device
# thread needs. So a stream is written at most this often, which is about a screen's refresh.
_WRITE_SECONDS = 0.02


class Outbox:
    """A reply's first and last events are never held back. Only the event loop uses it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._batches: asyncio.Queue[list[Event]] = asyncio.Queue()
        self._held: list[Event] = []
        self._timer: asyncio.TimerHandle | None = None
        self._released_at = self._loop.time() - _WRITE_SECONDS

    def put(self, event: Event) -> None:
        self._held.append(event)
        if isinstance(event, Done | Failed):
            self._release()
        elif not self._timer:
            # Even when this time has passed, the events of one token leave together.
            self._timer = self._loop.call_at(self._released_at + _WRITE_SECONDS, self._release)

    async def get(self) -> list[Event]:
        """The next events, in order. The last batch ends with `Done` or `Failed`."""
        return await self._batches.get()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._released_at = self._loop.time()
        self._batches.put_nowait(self._held)
        self._held = []
