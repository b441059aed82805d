"""A reply's tokens as text, though a token may hold only a part of a character."""

import codecs
import unicodedata
from typing import NamedTuple

from .measure import Token

_SYMBOLS = {"\n": "↵\n", "\t": "⇥", " ": "␣"}


class Split(NamedTuple):
    before: str
    at: str  # the whole characters that one token has a part in
    after: str


def spell(tokens: list[Token]) -> str:
    return _bytes_of(tokens).decode(errors="replace")


def split_at(tokens: list[Token], position: int) -> Split:
    text = spell(tokens)
    if position >= len(tokens):
        return Split(text, "", "")
    # This decoder holds back an unfinished character, and `spell` counts it as one.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    start = len(decoder.decode(_bytes_of(tokens[:position])))
    end = len(spell(tokens[: position + 1]))
    # An accent or a vowel sign stays with its letter.
    while start > 0 and _is_combining(text[start : start + 1]):
        start -= 1
    while _is_combining(text[end : end + 1]):
        end += 1
    return Split(text[:start], text[start:end], text[end:])


def visible(text: str) -> str:
    """Gives a shape to the characters that have none, so that a mark on them can be seen."""
    shapes = []
    for character in text:
        if character in _SYMBOLS:
            shapes.append(_SYMBOLS[character])
        elif character.isprintable():
            shapes.append(character)
        else:
            shapes.append(f"[U+{ord(character):04X}]")
    return "".join(shapes)


def name_token(tokens: list[Token], position: int) -> str:
    """The token's text in quotes, or its bytes if they are not whole characters."""
    piece = bytes(tokens[position]["bytes"])
    try:
        return repr(piece.decode())
    except UnicodeDecodeError:
        return f"the part {piece.hex(' ').upper()} of {split_at(tokens, position).at!r}"


def _bytes_of(tokens: list[Token]) -> bytes:
    return b"".join(bytes(token["bytes"]) for token in tokens)


def _is_combining(character: str) -> bool:
    return bool(character) and unicodedata.category(character).startswith("M")
