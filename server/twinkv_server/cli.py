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

from .launch import AGENTS, launch
from .terminal import chat


class _Parser(argparse.ArgumentParser):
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
        self.flag(
            name, _matching(form, f"one of {', '.join(options)}"), default, text, metavar=form
        )


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parse(arguments)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("twinkv").setLevel(logging.INFO)
    try:
        {"serve": _serve, "chat": chat, "launch": launch, "probe": _probe}[flags.command](flags)
    except StartupError as error:
        sys.exit(f"twinkv: {error}")
    except KeyboardInterrupt:
        os._exit(130)  # a load or a compile on the device thread cannot be interrupted


def _serve(flags: argparse.Namespace) -> None:
    from .serve import serve  # slow to import, and the other commands have no use for it

    serve(flags)


def _probe(flags: argparse.Namespace) -> None:
    from .probe.matrix import probe

    probe(flags)


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _Parser(prog="twinkv", description="An LLM server for coding agents.")
    parser.add_argument("--version", action="version", version=version("twinkv"))
    commands = parser.add_subparsers(dest="command", required=True)
    variables = "Each flag is also a variable: --cache-memory is TWINKV_CACHE_MEMORY."
    _serve_flags(commands.add_parser("serve", help="serve a model over HTTP", epilog=variables))

    talk = commands.add_parser(
        "chat", help="chat with a running server, and see what each turn reuses"
    )
    start = commands.add_parser("launch", help="start a coding agent against a running server")
    url = _matching(r"https?://\S+", "a URL, such as http://127.0.0.1:8000")
    local = f"http://127.0.0.1:{os.environ.get('TWINKV_PORT') or 8000}"
    for client in (talk, start):
        client.flag("--url", url, local, "the server")
    talk.flag("--system", str, None, "a system prompt", metavar="TEXT")
    talk.flag("--max-tokens", _integer(1, 2**24), None, "the longest reply", metavar="N")
    start.add_argument("agent", choices=list(AGENTS))
    start.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the agent")

    check = commands.add_parser(
        "probe", help="check on a model that shift and speculation are sound"
    )
    _model_flags(check)
    check.add_argument(
        "--speculate", choices=["ngram", "mtp"], default="ngram", help="in cells A1 and A2"
    )
    check.flag(
        "--ctx", _integer(64, 2**24), None, "the context to cross (default: that of the texts)"
    )
    check.flag("--branches", _integer(1, 5), "5", "how often each marker is asked about")
    check.flag(
        "--texts",
        Path,
        None,
        "a JSON file (default: the model's probe.json, else built in)",
        metavar="FILE",
    )
    check.add_argument("--json", action="store_true", help="print JSON in place of the table")
    check.set_defaults(deterministic=False)

    flags = parser.parse_args(arguments)
    if flags.command == "serve":
        flags.transient_tag = flags.transient_tag.split(",") if flags.transient_tag else []
    elif flags.command == "launch" and any(a.split("=")[0] == "--url" for a in flags.arguments[:1]):
        start.error("--url goes before the agent's name")
    return flags


def _model_flags(parser: _Parser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        default=os.environ.get("TWINKV_MODEL"),
        help="a Hub id or a folder (default: a small model that suits the device)",
    )
    flag, choice = parser.flag, parser.choice
    choice("--backend", ["auto", "mlx", "jax"], "auto", "auto is MLX on Metal, else JAX")
    choice("--dtype", ["auto", "bfloat16", "float32"], "auto", "auto is float32 only on a CPU")
    flag("--cache-memory", _size, None, "the cache's budget, such as 8GiB", metavar="SIZE")
    flag("--chat-template", Path, None, "a Jinja file in place of the model's", metavar="FILE")
    flag(
        "--mtp-head",
        Path,
        None,
        "safetensors with the MTP head that the model lacks",
        metavar="FILE",
    )


def _serve_flags(serve: _Parser) -> None:
    _model_flags(serve)
    flag, choice = serve.flag, serve.choice
    flag("--host", str, "127.0.0.1", "the address to listen on")
    flag("--port", _integer(0, 65535), "8000", "0 takes any free port")
    flag("--ctx", _integer(2, 2**24), None, "tokens per conversation (default: the most that fits)")
    flag("--parallel", _integer(1, 256), "4", "requests computed together")
    choice("--history", ["live", "exact"], "live", "exact shows the model just what is sent")
    choice("--context-shift", ["off", "rebuild", "slide"], "off", "what happens at the limit")
    choice("--speculate", ["auto", "off", "ngram", "mtp"], "auto", "where drafts come from")
    flag(
        "--deterministic",
        _switch,
        "no",
        "the same bits alone or in company, cold or warm",
        action=_On,
        nargs=0,
    )
    choice("--thinking", ["on", "off"], None, "for the requests that do not say")
    tags = _matching(r"[\w:.-]+(,[\w:.-]+)*", "a tag's bare name, such as my-note")
    text = "one more tag whose blocks clients drop; repeatable"
    flag("--transient-tag", tags, None, text, action=_Join, metavar="TAG")


class _Join(argparse.Action):
    """A repeatable flag, kept in the comma-separated form of its variable, which it replaces."""

    def __call__(
        self, parser: Any, flags: argparse.Namespace, value: Any, name: Any = None
    ) -> None:
        before = getattr(flags, self.dest)
        setattr(flags, self.dest, value if before is self.default else f"{before},{value}")


class _On(argparse.Action):
    """A flag with no value, whose variable is still checked."""

    def __call__(
        self, parser: Any, flags: argparse.Namespace, value: Any, name: Any = None
    ) -> None:
        setattr(flags, self.dest, True)


def _switch(text: str) -> bool:
    return _matching("1|yes|true|0|no|false", "yes or no")(text.lower()) in ("1", "yes", "true")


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
