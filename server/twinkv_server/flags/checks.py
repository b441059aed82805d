"""Checks of a flag's text. Each returns the typed value, or raises `click.BadParameter`."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from click import BadParameter

T = TypeVar("T")

_SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise BadParameter(f"{text!r} is not {wanted}")
        return text

    return check


def list_matching(pattern: str, wanted: str) -> Callable[[str], str]:
    """One item, or several with commas between them."""
    return matching(f"({pattern})(,({pattern}))*", wanted)


def one_of(values: Mapping[str, T]) -> Callable[[str], T]:
    def check(text: str) -> T:
        if text not in values:
            raise BadParameter(f"{text!r} is not one of {', '.join(values)}")
        return values[text]

    return check


def keyword(words: Iterable[str]) -> Callable[[str], str]:
    """For a positional argument. A wrong word is not repeated, since it may be a stray key."""
    allowed = list(words)

    def check(text: str) -> str:
        if text not in allowed:
            raise BadParameter(f"choose from {', '.join(allowed)}")
        return text

    return check


def integer(low: int, high: int) -> Callable[[str], int]:
    def check(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise BadParameter(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return check


def yes_or_no(text: str) -> bool:
    answer = text.lower()
    if answer in ("1", "yes", "true"):
        return True
    if answer in ("0", "no", "false"):
        return False
    raise BadParameter(f"{answer!r} is not yes or no")


def size(text: str) -> int:
    found = re.fullmatch(r"(?P<number>\d+(\.\d+)?) ?(?P<unit>[kmgt]?)i?b?", text.lower())
    if not found:
        raise BadParameter(f"{text!r} is not a size, such as 512MiB or 8GiB")
    return int(float(found["number"]) * _SIZE_UNITS[found["unit"]])


def size_or_off(text: str) -> int:
    if text == "off":
        return 0
    return size(text)


def keys(text: str) -> str:
    """One key, or several with commas between them. The message never repeats the text."""
    if not re.fullmatch(r"[!-~]+", text) or not all(text.split(",")):
        raise BadParameter("a key is printable ASCII, with no space or comma")
    return text


def single_key(text: str) -> str:
    """A key that was split at a comma would become shorter keys, each of which gives access."""
    if "," in keys(text):
        raise BadParameter("a key has no comma; repeat the flag for several")
    return text


url = matching(r"https?://\S+", "a URL, such as http://127.0.0.1:8000")
