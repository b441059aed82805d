"""Carries token events from the device thread to the requests on the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from twinkv_common.scheduling.events import TokenEvent


class Mailbox:
    """One request's token events. It is made and read on the event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[TokenEvent] = asyncio.Queue()


Letter = tuple[Mailbox, TokenEvent]


def deliver(letters: Iterable[Letter]) -> None:
    """Wake the loop once for a whole step, as each wake-up can take the GIL from the caller."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[Letter]] = defaultdict(list)
    for mailbox, event in letters:
        by_loop[mailbox.loop].append((mailbox, event))
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed, as the server stops
            loop.call_soon_threadsafe(_put, own)


def _put(letters: list[Letter]) -> None:
    for mailbox, event in letters:
        mailbox.events.put_nowait(event)
