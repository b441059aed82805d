"""Text to tokens and back, keeping what people wrote apart from a template's control strings.

A control string, such as `<|im_end|>` or `<think>`, has a token of its own. A segment is one
control string and the text up to the next. No token crosses segments, so each is encoded alone.
"""

import re
import secrets
from collections.abc import Iterable, Iterator

from ..recent_cache import RecentCache
from .vocabularies import Vocabulary

_CACHED_BYTES = 64 << 20
_ENTRY_BYTES = 256  # besides its text and its tokens
_TOKEN_BYTES = 8
_SLICE_CHARACTERS = 1 << 16

# `escape` puts this inside a control string so that `encode` does not recognise it, and `encode`
# takes it out again. It is random so that no client can write it, and it has only letters and
# digits so that it survives a template's filters.
_ESCAPE = "x" + secrets.token_hex(12)


class Tokenizer:
    """One model's tokenizer. The thread pool encodes with it, and the event loop decodes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        controls = vocabulary.controls
        self._control_tokens = frozenset(controls.values())
        self._control_pattern = _any_of(controls)
        self._special_pattern = _any_of(
            text for text, token in controls.items() if token in vocabulary.special
        )
        self._byte_tokens = {
            ord(piece): token
            for token, piece in enumerate(vocabulary.pieces)
            if len(piece) == 1 and token not in self._control_tokens
        }
        # Whether the vocabulary puts a space before a text, as SentencePiece does.
        self.adds_space = self._decode(vocabulary.encode("", "a")) == b" a"
        # An agent resends its history with every request, so encoded segments are cached.
        self._cache = RecentCache[tuple[str, str], tuple[int, ...]](_CACHED_BYTES)
        # Cached segments share these objects, so a token takes 8 bytes there instead of 40.
        self._ids = list(range(len(vocabulary.pieces)))

    def escape(self, text: str, keep_markup: bool = False) -> str:
        """Make `encode` treat the control strings in this text as ordinary text.

        `keep_markup` spares those that are not special tokens, such as `<think>`.
        """
        if keep_markup:
            return self._special_pattern.sub(_escaped, text)
        return self._control_pattern.sub(_escaped, text)

    def split(self, text: str) -> list[str]:
        """The text before the first control string, then each control string and its text."""
        return self._control_pattern.split(text)

    def encode(self, text: str) -> list[int]:
        """Encode a prompt, in which each control string that is not escaped becomes its token."""
        tokens: list[int] = []
        for control, following in self._segments(text):
            tokens += self._encode_segment_cached(control, following)
        return tokens

    def estimate_if_oversized(self, text: str, ctx: int) -> int | None:
        """A prompt's likely tokens if they are over twice `ctx`, having encoded only its start."""
        if len(text) < _SLICE_CHARACTERS:
            return None  # It is cheap to encode in full.
        tokens = 0
        characters = 0
        for control, piece in self._slices(text):
            tokens += len(self._encode_segment_cached(control, piece))
            characters += len(control) + len(piece)
            if tokens > 2 * ctx:
                return tokens * len(text) // characters
        return None

    def count(self, text: str) -> int:
        """Count the tokens of plain text, without adding it to the cache."""
        return len(self.vocabulary.encode("", text))

    def encode_fragment(self, text: str) -> list[int]:
        """Tokens that spell exactly this text, with no added space, to follow other tokens."""
        tokens = self._encode_segment("", text)
        if self._decode(tokens) == text.encode():
            return tokens
        return self._encode_bytes(text.encode())

    def piece(self, token: int) -> bytes:
        """The bytes that a token spells."""
        pieces = self.vocabulary.pieces
        if token >= len(pieces):  # A model may have more logits than its tokenizer has pieces.
            return b""
        return pieces[token]

    def _segments(self, text: str) -> Iterator[tuple[str, str]]:
        """Each control string with its text. The first has no control string."""
        parts = self.split(text)
        return zip(["", *parts[1::2]], parts[::2], strict=True)

    def _slices(self, text: str) -> Iterator[tuple[str, str]]:
        """The segments, with the long ones in parts, whose tokens may differ where they join."""
        for control, following in self._segments(text):
            yield control, following[:_SLICE_CHARACTERS]
            for start in range(_SLICE_CHARACTERS, len(following), _SLICE_CHARACTERS):
                yield "", following[start : start + _SLICE_CHARACTERS]

    def _encode_segment_cached(self, control: str, text: str) -> tuple[int, ...]:
        segment = (control, text)
        tokens = self._cache.get(segment)
        if tokens is None:
            tokens = tuple(map(self._ids.__getitem__, self._encode_segment(control, text)))
            self._cache.put(segment, tokens, _ENTRY_BYTES + len(text) + _TOKEN_BYTES * len(tokens))
        return tokens

    def _encode_segment(self, control: str, text: str) -> list[int]:
        tokens = self.vocabulary.encode(control, text.replace(_ESCAPE, ""))
        if not control:
            return self._without_control_tokens(tokens)
        return tokens[:1] + self._without_control_tokens(tokens[1:])

    def _without_control_tokens(self, tokens: list[int]) -> list[int]:
        """Respell control tokens as bytes. A vocabulary may match them as ordinary pieces too."""
        if self._control_tokens.isdisjoint(tokens):
            return tokens
        respelled: list[int] = []
        for token in tokens:
            if token in self._control_tokens:
                respelled += self._encode_bytes(self.piece(token))
            else:
                respelled.append(token)
        return respelled

    def _encode_bytes(self, data: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]

    def _decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))


def _escaped(match: re.Match[str]) -> str:
    control = match.group()
    return control[0] + _ESCAPE + control[1:]


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of the strings that matches."""
    longest_first = sorted(strings, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first))
    if not alternatives:
        alternatives = "(?!)"  # This matches nowhere, and an empty pattern would match everywhere.
    return re.compile(f"({alternatives})")
