"""Sampled tokens to text that is safe to send: whole characters, and nothing of a stop string."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence

from .tokenizer import Tokenizer


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), markers: Sequence[str] = ()
    ) -> None:
        """Special tokens spell nothing, unless they are part of one of the `markers`."""
        self._markers = [marker.encode() for marker in markers]
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._released: list[str] = []
        self._released_length = 0
        self._held = ""
        self._tokens: list[int] = []
        self._bounds = [(0, 0)]  # (characters, tokens) wherever both end together
        self.stopped_at: str | None = None

    def push(self, token: int) -> str:
        """The text that this token lets out."""
        self._tokens.append(token)
        piece, special = self._tokenizer.piece(token), self._tokenizer.vocabulary.special
        if token not in special or any(piece in marker for marker in self._markers):
            self._held += self._decoder.decode(piece)
        if not self._decoder.getstate()[0]:
            self._bounds.append((self._released_length + len(self._held), len(self._tokens)))
        if found := [(at, stop) for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            at, self.stopped_at = min(found)
            self._held = self._held[:at]
            return self.flush()
        return self._release(min(map(self._possible_start, self._stops), default=len(self._held)))

    def flush(self) -> str:
        """At the end: a false start of a stop string is let out, and half a character is not."""
        return self._release(len(self._held))

    @property
    def whole_tokens(self) -> int:
        """How many tokens have had all their text released."""
        return self._last_bound()[1]

    def spelling(self) -> list[int]:
        """Tokens for just the released text: those sampled, but for one that a stop string cut."""
        characters, count = self._last_bound()
        rest = "".join(self._released)[characters:]
        return self._tokens[:count] + self._tokenizer.encode_fragment(rest)

    def _last_bound(self) -> tuple[int, int]:
        return self._bounds[
            bisect_right(self._bounds, (self._released_length, len(self._tokens))) - 1
        ]

    def _possible_start(self, stop: str) -> int:
        at = self._held.find(stop[0])
        while at >= 0 and not stop.startswith(self._held[at:]):
            at = self._held.find(stop[0], at + 1)
        return at if at >= 0 else len(self._held)

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self._released.append(text)
        self._released_length += len(text)
        return text
