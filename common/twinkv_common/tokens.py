"""Comparing and searching lists of token ids at the speed of C."""

from collections.abc import Iterable


def common_prefix(a: list[int], b: list[int]) -> int:
    """How many tokens the two lists start with in common, found by bisecting with slices."""
    low = 0
    high = min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def searchable(tokens: Iterable[int]) -> str:
    """One character for each token, so that `str.find` can look for a run of tokens."""
    return "".join(map(chr, tokens))
