"""Text to tokens and back, keeping what people wrote apart from a template's control strings."""

import re
import secrets
import threading
from collections.abc import Iterable

import cachetools

from .vocabularies import Vocabulary

_CACHED_TOKENS = 2_000_000
# Breaks a control string while a template handles it. Letters survive any Jinja filter.
_BREAK = "x" + secrets.token_hex(12)


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        controls = vocabulary.controls
        self._control_ids = frozenset(controls.values())
        self._any_control = _pattern(controls)
        self._special = _pattern(text for text, n in controls.items() if n in vocabulary.special)
        self._by_piece = {
            p: n for n, p in enumerate(vocabulary.pieces) if n not in self._control_ids
        }
        self.adds_space = self._spelling(vocabulary.encode("", "a")) == b" a"
        # An agent resends its history with every request, so each stretch is encoded once.
        cache = cachetools.LRUCache[object, list[int]](_CACHED_TOKENS, lambda ids: len(ids) + 32)
        self._encode_stretch = cachetools.cached(cache, lock=threading.Lock())(self._stretch)

    def escape(self, text: str, keep_markup: bool = False) -> str:
        """Make control strings ordinary text to `encode`. Markup is the likes of `<think>`."""
        pattern = self._special if keep_markup else self._any_control
        return pattern.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

    def split(self, text: str) -> list[str]:
        """Text, then a control string and text in turn."""
        return self._any_control.split(text)

    def encode(self, text: str) -> list[int]:
        parts = ["", *self.split(text)]
        tokens: list[int] = []
        for control, stretch in zip(parts[::2], parts[1::2], strict=True):
            tokens += self._encode_stretch(control, stretch)
        return tokens

    def count(self, text: str) -> int:
        """Of plain text, which is not remembered."""
        return len(self.vocabulary.encode("", text))

    def encode_fragment(self, text: str) -> list[int]:
        """Tokens that spell exactly this text, to follow other tokens."""
        tokens = self._stretch("", text)
        return tokens if self._spelling(tokens) == text.encode() else self._by_bytes(text.encode())

    def piece(self, token: int) -> bytes:
        """A model may have more logits than its tokenizer has pieces."""
        return self.vocabulary.pieces[token] if token < len(self.vocabulary.pieces) else b""

    def _stretch(self, control: str, text: str) -> list[int]:
        tokens = self.vocabulary.encode(control, text.replace(_BREAK, ""))
        head = 1 if control else 0
        if self._control_ids.isdisjoint(tokens[head:]):
            return tokens
        # A vocabulary may hold control strings as ordinary pieces too, and match them regardless.
        safe = tokens[:head]
        for token in tokens[head:]:
            safe += self._by_bytes(self.piece(token)) if token in self._control_ids else [token]
        return safe

    def _by_bytes(self, data: bytes) -> list[int]:
        return [self._by_piece[one] for byte in data if (one := bytes([byte])) in self._by_piece]

    def _spelling(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))


def _pattern(strings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
