"""The `twinkv` command."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from twinkv_common.errors import StartupError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"twinkv: {message} (see `{self.prog} --help`)\n")


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parse(arguments)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("twinkv").setLevel(logging.INFO)
    try:
        from .serve import serve  # slow to import, and `--help` has no use for it

        serve(flags)
    except StartupError as error:
        sys.exit(f"twinkv: {error}")
    except KeyboardInterrupt:
        os._exit(130)  # a load or a compile on the device thread cannot be interrupted


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _Parser(
        prog="twinkv", description="An LLM server for coding agents.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=version("twinkv"))
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve",
        help="serve a model over HTTP",
        epilog="Each flag is also a variable: --cache-memory is TWINKV_CACHE_MEMORY.",
        allow_abbrev=False,
    )
    serve.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        default=os.environ.get("TWINKV_MODEL"),
        help="a Hub id or a folder (default: a small model that suits the device)",
    )

    def flag(
        name: str, kind: Callable[[str], Any], default: str | None, text: str, **more: Any
    ) -> None:
        variable = "TWINKV_" + name[2:].upper().replace("-", "_")
        text += f" (default: {default})" if default else ""
        # argparse checks a string default as it does the flag, and only when the flag is absent.
        serve.add_argument(
            name, type=kind, default=os.environ.get(variable) or default, help=text, **more
        )

    def choice(name: str, options: list[str], text: str) -> None:
        form = "|".join(options)
        flag(name, _matching(form, f"one of {', '.join(options)}"), options[0], text, metavar=form)

    choice("--backend", ["auto", "mlx", "jax"], "auto is MLX on Metal, else JAX on CUDA or the CPU")
    flag("--host", str, "127.0.0.1", "the address to listen on")
    flag("--port", _integer(0, 65535), "8000", "0 takes any free port")
    flag("--ctx", _integer(2, 2**24), None, "tokens per conversation (default: the most that fits)")
    flag("--parallel", _integer(1, 256), "4", "requests computed together")
    choice("--dtype", ["auto", "bfloat16", "float32"], "auto is float32 on a CPU, else bfloat16")
    flag(
        "--cache-memory", _size, None, "the budget for cached states, such as 8GiB", metavar="SIZE"
    )
    choice(
        "--history",
        ["live", "exact"],
        "live goes on from what the model saw; exact from what is sent",
    )
    flag(
        "--chat-template", Path, None, "a Jinja file to use in place of the model's", metavar="FILE"
    )
    tags = _matching(r"[\w:.-]+(,[\w:.-]+)*", "a tag's bare name, such as my-note")
    flag(
        "--transient-tag",
        tags,
        None,
        "one more tag whose blocks clients drop; repeatable",
        action=_Join,
        metavar="TAG",
    )
    flags = parser.parse_args(arguments)
    flags.transient_tag = flags.transient_tag.split(",") if flags.transient_tag else []
    return flags


class _Join(argparse.Action):
    """A repeatable flag, kept in the comma-separated form of its variable, which it replaces."""

    def __call__(
        self, parser: Any, flags: argparse.Namespace, value: Any, name: Any = None
    ) -> None:
        before = getattr(flags, self.dest)
        setattr(flags, self.dest, value if before is self.default else f"{before},{value}")


def _matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return text

    return check


def _integer(low: int, high: int) -> Callable[[str], int]:
    def check(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return check


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 512MiB or 8GiB")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
