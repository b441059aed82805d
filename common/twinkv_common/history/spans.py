"""Transient spans: tagged blocks that a client injects into one turn and drops from the next."""

import re
from collections.abc import Iterable
from typing import NamedTuple

DEFAULT_TAGS = ("system-reminder", "environment_details")


class Split(NamedTuple):
    visible: str
    spans: tuple[str, ...]


class SpanScanner:
    def __init__(self, tags: Iterable[str] = DEFAULT_TAGS) -> None:
        names = "|".join(map(re.escape, tags))
        self._tag = re.compile(rf"<(?:(?P<open>{names})(?:\s[^<>]*)?|/(?P<close>{names}))>")

    def split(self, text: str) -> Split:
        """Part a text from its spans, in linear time. The ends of the visible text are stripped."""
        bounds = self._bounds(text)
        starts = [0, *(end for _, end in bounds)]
        ends = [*(start for start, _ in bounds), len(text)]
        pieces: list[str] = []
        for start, end in zip(starts, ends, strict=True):
            piece = text[start:end]
            # A span between two pieces came with one run of whitespace of its own.
            if pieces and piece[:1].isspace():
                pieces[-1] = pieces[-1].rstrip()
            if piece:
                pieces.append(piece)
        return Split("".join(pieces).strip(), tuple(text[start:end] for start, end in bounds))

    def _bounds(self, text: str) -> list[tuple[int, int]]:
        """The outermost closed spans. A closing tag pairs with the nearest open one of its name."""
        unclosed: dict[str, list[int]] = {}
        bounds: list[tuple[int, int]] = []
        for tag in self._tag.finditer(text):
            if tag["open"]:
                unclosed.setdefault(tag["open"], []).append(tag.start())
            elif unclosed.get(tag["close"]):
                start = unclosed[tag["close"]].pop()
                while bounds and bounds[-1][0] > start:
                    bounds.pop()
                for starts in unclosed.values():
                    while starts and starts[-1] > start:
                        starts.pop()
                bounds.append((start, tag.end()))
        return bounds
