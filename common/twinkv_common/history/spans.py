"""Spans: tagged blocks that a client injects into one turn and drops from the next."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

DEFAULT_TAGS = ("system-reminder", "environment_details")


class Split(NamedTuple):
    visible: str  # the text without its spans, stripped at both ends
    spans: tuple[str, ...]  # with their tags


class SpanScanner:
    """Finds the spans that have these tag names. It keeps no state, so any thread may use it."""

    def __init__(self, tags: Iterable[str] = DEFAULT_TAGS) -> None:
        names = "|".join(map(re.escape, tags))
        opening = rf"(?P<open>{names})(?:\s[^<>]*)?"  # it may have attributes
        closing = rf"/(?P<close>{names})"
        self._tag_pattern = re.compile(f"<(?:{opening}|{closing})>")

    def split(self, text: str) -> Split:
        """Separate a text from its spans, in linear time."""
        if not self._tag_pattern.search(text):  # as for most of a long history
            return Split(visible=text.strip(), spans=())
        spans = []
        pieces = []
        position = 0
        for span in self._find_spans(text):
            pieces.append(text[position : span.start])
            spans.append(text[span.start : span.stop])
            position = span.stop
        pieces.append(text[position:])
        return Split(visible=_join(pieces), spans=tuple(spans))

    def _find_spans(self, text: str) -> list[range]:
        """The outermost closed spans. A closing tag pairs with the nearest open one of its name."""
        open_tags: defaultdict[str, list[int]] = defaultdict(list)  # where they start, by name
        spans: list[range] = []
        for tag in self._tag_pattern.finditer(text):
            if tag["open"]:
                open_tags[tag["open"]].append(tag.start())
            elif open_tags[tag["close"]]:
                start = open_tags[tag["close"]].pop()
                # The new span takes in the spans and the unclosed tags that lie inside it.
                while spans and spans[-1].start > start:
                    spans.pop()
                for starts in open_tags.values():
                    while starts and starts[-1] > start:
                        starts.pop()
                spans.append(range(start, tag.end()))
        return spans


def _join(pieces: list[str]) -> str:
    """Join the text around spans, as a client that drops them would leave it."""
    kept: list[str] = []
    for piece in pieces:
        if not piece:
            continue
        # Where whitespace lies on both sides of a span, one run of it came with the span.
        if kept and piece[0].isspace():
            kept[-1] = kept[-1].rstrip()
        kept.append(piece)
    return "".join(kept).strip()
