"""The host's account of the page pool."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twinkv_common.engine import CacheFullError

from .pool import PAGE

# Page numbers. A step's page table is made of copies of these, so they are arrays and not lists.
Pages = NDArray[np.int32]
NO_PAGES: Pages = np.zeros(0, np.int32)


@dataclass
class Allocation:
    """The pages of a sequence, or of a checkpoint, which has no length."""

    pages: Pages
    length: int = 0  # in tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def slots_of(pages: Pages, positions: NDArray[np.integer]) -> NDArray[np.int32]:
    """Where these tokens of a sequence are in the pool: a row of pages, and a row of offsets."""
    return np.stack([pages[positions // PAGE], positions % PAGE]).astype(np.int32)


class PageAllocator:
    """A reference count for each page of the pool. Only the device thread uses it."""

    def __init__(self, count: int) -> None:
        self._references = np.zeros(count, np.int32)
        self._free = list(reversed(range(count)))

    @property
    def used(self) -> int:
        return len(self._references) - len(self._free)

    def allocate(self, count: int) -> Pages:
        if count > len(self._free):
            raise CacheFullError
        pages = np.array([self._free.pop() for _ in range(count)], np.int32)
        self._references[pages] = 1
        return pages

    def share(self, pages: Pages) -> Pages:
        """Add a reference to each page, and return a list of them for the new holder."""
        self._references[pages] += 1
        return pages.copy()

    def is_shared(self, page: int) -> bool:
        return bool(self._references[page] > 1)

    def release(self, pages: Pages) -> None:
        self._references[pages] -= 1
        self._free += pages[self._references[pages] == 0].tolist()
