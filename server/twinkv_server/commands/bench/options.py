"""The flags of `twinkv bench`. None has a variable, so that a command line says all of a run."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

import click

from ...flags import checks
from ...flags.options import choice, flag
from ...flags.parsing import OptionalValue


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """Each field has its flag's name."""

    model: str | None
    twinkv: tuple[str, ...]  # the flags of each twinkv to start
    url: tuple[str, ...]
    api_key: str | None = field(repr=False)
    peer: tuple[str, ...]
    gguf: Path | None
    only: str | None
    rounds: int
    tokens: int
    out: Path

    @property
    def has_only_random_weights(self) -> bool:
        """Whether all the servers that are started make their weights up."""
        if self.peer or not self.twinkv:
            return False
        return all("--random-weights" in shlex.split(flags) for flags in self.twinkv)


def _shell_words(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError as error:
        raise click.BadParameter(str(error).lower()) from None
    return text


BENCH_FLAGS = (
    click.Argument(["model"], required=False),
    OptionalValue(
        ["--twinkv"],
        type=_shell_words,
        multiple=True,
        metavar="[FLAGS]",
        help="start twinkv with these flags, as in --twinkv='--quantize 8'; repeatable",
    ),
    flag(
        "--url",
        checks.url,
        "an OpenAI-compatible server; repeatable",
        has_variable=False,
        repeatable=True,
    ),
    flag("--api-key", checks.keys, "for the servers at --url", metavar="KEY", has_variable=False),
    choice(
        "--peer",
        ["llama.cpp", "mlx-lm"],
        "start a peer; repeatable",
        has_variable=False,
        repeatable=True,
    ),
    flag(
        "--gguf", checks.path, "the same weights, for llama.cpp", metavar="FILE", has_variable=False
    ),
    flag(
        "--only",
        str,
        "such as prefill-2k,decode (default: all)",
        metavar="WORKS",
        has_variable=False,
    ),
    flag(
        "--rounds",
        checks.integer(1, 100),
        "how often each work is run",
        default="3",
        metavar="N",
        has_variable=False,
    ),
    flag(
        "--tokens",
        checks.token_count(2, 1024),
        "per reply",
        default="128",
        metavar="N",
        has_variable=False,
    ),
    flag(
        "--out",
        checks.path,
        "for the table, JSON and chart",
        default=".",
        metavar="FOLDER",
        has_variable=False,
    ),
)
