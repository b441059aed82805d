"""The `twinkv` command. It imports only the subcommand that is run, since some are slow to load."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import click

from twinkv_common.errors import StartupError

from ..flags import checks
from ..flags.parsing import Command, parse_or_exit
from ..flags.serving import parse_settings

__all__ = ["main", "parse", "parse_settings"]


class _Subcommand(NamedTuple):
    module: str  # which defines a `Command` under the subcommand's name
    summary: str


_SUBCOMMANDS = {
    "serve": _Subcommand(".serve", "serve a model over HTTP"),
    "chat": _Subcommand(".chat", "chat with a running server, and see what each turn reuses"),
    "launch": _Subcommand(".launch", "start a coding agent against a running server"),
    "probe": _Subcommand(".probe.command", "check on a model that shift and speculation are sound"),
    "bench": _Subcommand(".bench.command", "measure servers against each other"),
    "compare": _Subcommand(".compare.command", "run the same prompts on both engines"),
    "cache": _Subcommand(".cache", "list, prune or clear the disk cache"),
    "doctor": _Subcommand(".doctor", "say what this machine can run, and what it lacks"),
}


class _Root(Command):
    """Lists the subcommands from their table. A `click.Group` would import them all for that."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in _SUBCOMMANDS.items()])


@click.command(cls=_Root)
@click.version_option(package_name="twinkv", message="%(version)s")
@click.argument("command", type=checks.keyword(_SUBCOMMANDS))
@click.argument("arguments", nargs=-1)
def _twinkv(command: str, arguments: Sequence[str]) -> None:
    """An LLM server for coding agents."""


def parse(arguments: Sequence[str]) -> click.Context:
    """The subcommand and its checked parameters. Nothing has run yet."""
    root = parse_or_exit(_twinkv, "twinkv", arguments)
    name = root.params["command"]
    module = import_module(_SUBCOMMANDS[name].module, __package__)
    return parse_or_exit(getattr(module, name), f"twinkv {name}", root.params["arguments"])


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text need not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    try:
        context = parse(arguments)
        logging.getLogger("twinkv").setLevel(logging.INFO)
        context.command.invoke(context)
    except StartupError as error:
        sys.exit(f"twinkv: {error}")
    except KeyboardInterrupt:
        os._exit(130)  # a load or a compile on the device thread cannot be interrupted
