"""Command-line flags that are also variables, and the checks of their values."""

import argparse
import os
import re
from collections.abc import Callable
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"twinkv: {message} (see `{self.prog} --help`)\n")

    def flag(
        self, name: str, kind: Callable[[str], Any], default: str | None, text: str, **more: Any
    ) -> None:
        variable = "TWINKV_" + name[2:].upper().replace("-", "_")
        text += f" (default: {default})" if default else ""
        # argparse checks a string default as it does the flag, and only when the flag is absent.
        self.add_argument(
            name, type=kind, default=os.environ.get(variable) or default, help=text, **more
        )

    def choice(self, name: str, options: list[str], default: str | None, text: str) -> None:
        form = "|".join(options)
        self.flag(name, matching(form, f"one of {', '.join(options)}"), default, text, metavar=form)


class Join(argparse.Action):
    """A repeatable flag, kept in the comma-separated form of its variable, which it replaces."""

    def __call__(
        self, parser: Any, flags: argparse.Namespace, value: Any, name: Any = None
    ) -> None:
        before = getattr(flags, self.dest)
        setattr(flags, self.dest, value if before is self.default else f"{before},{value}")


class JoinKeys(Join):
    """Split at a comma, a key would become shorter ones that each open the door."""

    def __call__(
        self, parser: Any, flags: argparse.Namespace, value: Any, name: Any = None
    ) -> None:
        if "," in value:
            parser.error("argument --api-key: a key has no comma; repeat the flag for several")
        super().__call__(parser, flags, value, name)


class On(argparse.Action):
    """A flag with no value, whose variable is still checked."""

    def __call__(
        self, parser: Any, flags: argparse.Namespace, value: Any, name: Any = None
    ) -> None:
        setattr(flags, self.dest, True)


def switch(text: str) -> bool:
    return matching("1|yes|true|0|no|false", "yes or no")(text.lower()) in ("1", "yes", "true")


def matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return text

    return check


def integer(low: int, high: int) -> Callable[[str], int]:
    def check(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return check


def size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 512MiB or 8GiB")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def size_or_off(text: str) -> int:
    return 0 if text == "off" else size(text)


def keys(text: str) -> str:
    """Unlike the other checks, it never repeats what it was given."""
    if not re.fullmatch(r"[!-~]+", text) or not all(text.split(",")):
        raise argparse.ArgumentTypeError("a key is printable ASCII, with no space or comma")
    return text
