"""The limit on how many requests may be arriving, waiting or running at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from twinkv_common.errors import RefusedError


class QueueLimit:
    """Only the event loop uses it. `elsewhere` counts the requests that have left `place`."""

    def __init__(self, capacity: int, elsewhere: Callable[[], int] = lambda: 0) -> None:
        self._capacity = capacity
        self._elsewhere = elsewhere
        self._held = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        """Hold a place in the queue, or refuse the request if there is none."""
        if self._held + self._elsewhere() >= self._capacity:
            raise RefusedError("the queue is full: try again shortly", 429)
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1
