"""Input that arrives in pieces, for parsers written as straight-line generators.

A parser yields whenever it needs more, so its result cannot depend on where the pieces were cut.
Nothing is scanned twice but the few characters that may begin a marker.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The input is not what the dialect allows here."""


class Reader:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.ended = False
        self.consumed: list[str] = []  # a parser clears this where it may want the text back

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self, *options: str) -> Step[str | None]:
        """The first option that the input goes on with."""
        for option in options:
            while not self._text.startswith(option, self._at):
                if self.ended or not option.startswith(
                    self._text[self._at : self._at + len(option)]
                ):
                    break
                yield
            else:
                return option
        return None

    def take(self, *options: str) -> Step[str | None]:
        found = yield from self.peek(*options)
        self._advance(len(found or ""))
        return found

    def expect(self, *options: str) -> Step[str]:
        """One of the options, after any whitespace."""
        yield from self.space()
        found = yield from self.take(*options)
        if found is None:
            raise MalformedError
        return found

    def space(self) -> Step[str]:
        return self.span(_SPACE)

    def span(self, characters: re.Pattern[str]) -> Step[str]:
        parts: list[str] = []
        yield from self.pass_span(characters, parts.append)
        return "".join(parts)

    def pass_span(self, characters: re.Pattern[str], sink: Sink) -> Step[None]:
        """Pass on a run of one class of characters, given as `[class]*`."""
        while True:
            found = characters.match(self._text, self._at)
            assert found
            sink(self._advance(found.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def character(self) -> Step[str]:
        if (yield from self.at_end()):
            raise MalformedError
        return self._advance(1)

    def at_end(self) -> Step[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def until(self, stops: tuple[str, ...], sink: Sink) -> Step[str | None]:
        """Pass on all that comes before the first stop, and take that. None at the end."""
        while True:
            yield from self.pass_span(_not_starting(stops), sink)
            if (yield from self.at_end()):
                return None
            if stop := (yield from self.take(*stops)):
                return stop
            sink(self._advance(1))

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += count
        self.consumed.append(text)
        return text


@cache
def _not_starting(stops: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"[^{''.join(re.escape(stop[0]) for stop in stops)}]*" if stops else "(?s).*")
