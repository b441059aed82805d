"""Reference counts for the pages of the pool."""

from collections.abc import Iterable

from twinkv_common.engine import CacheFullError


class PageAllocator:
    def __init__(self, count: int) -> None:
        self._users = [0] * count
        self._free = list(reversed(range(count)))

    @property
    def used(self) -> int:
        return len(self._users) - len(self._free)

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            raise CacheFullError
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._users[page] += 1
        return pages

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
