"""A comparison, for the terminal and as one page that needs nothing else."""

import shutil
import sys
from typing import Any, NamedTuple

import jinja2
from rich import box
from rich.cells import cell_len
from rich.table import Column, Table

from twinkv_common.model.sizing import show_bytes

from ..output import add_row, printable, render
from .measure import Comparison, Fork, Reply, Token, Turn

_DIVIDER = " | "
_NARROWEST_COLUMN = 20


class _SplitReply(NamedTuple):
    before: str
    at: str
    after: str


def text(comparison: Comparison) -> str:
    width = _column_width(comparison)
    lines = [_side_by_side([_describe_side(side) for side in comparison.sides], width)]
    for turn in comparison.turns:
        lines += ["", printable(f"> {turn.prompt}")]
        lines += [_side_by_side(columns, width) for columns in _rows(turn)]
        lines.append(_finding(turn))
    return "\n".join([*lines, "", _verdict(comparison)])


def page(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, package_path="."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        describe_cache=_describe_cache,
        describe_side=_describe_side,
        finding=_finding,
        split_at=_split_at,
        verdict=_verdict,
    )
    return environment.get_template("page.html.jinja").render(comparison=comparison)


def _column_width(comparison: Comparison) -> int:
    """Half of a terminal. In a pipe, it is the longest line, so that nothing wraps."""
    if sys.stdout.isatty():
        half = (shutil.get_terminal_size().columns - len(_DIVIDER)) // 2
        return max(half, _NARROWEST_COLUMN)
    columns = [_describe_side(side) for side in comparison.sides]
    for turn in comparison.turns:
        columns += [column for row in _rows(turn) for column in row]
    return max(cell_len(line) for column in columns for line in printable(column).split("\n"))


def _side_by_side(columns: list[str], width: int) -> str:
    table = Table(
        *(Column(width=width, overflow="fold") for _ in columns),
        box=box.ASCII,
        show_header=False,
        show_edge=False,
        pad_edge=False,
    )
    add_row(table, *columns)
    return render(table)


def _rows(turn: Turn) -> list[list[str]]:
    """The replies, and under them what was cached."""
    # The reasoning is included, since the sides may part in it.
    replies = [_spell(reply.tokens).expandtabs().removesuffix("\n") for reply in turn.replies]
    return [replies, [f"[{_describe_cache(reply)}]" for reply in turn.replies]]


def _split_at(reply: Reply, fork: Fork | None) -> _SplitReply:
    position = fork.position if fork else len(reply.tokens)
    return _SplitReply(
        before=_spell(reply.tokens[:position]),
        at=_spell(reply.tokens[position : position + 1]),
        after=_spell(reply.tokens[position + 1 :]),
    )


def _spell(tokens: list[Token]) -> str:
    return b"".join(bytes(token["bytes"]) for token in tokens).decode(errors="replace")


def _describe_side(side: dict[str, Any]) -> str:
    precision = side["dtype"]
    if side["bits"]:
        precision += f", {side['bits']}-bit"
    return (
        f"{side['backend']} on {side['device']}\n"
        f"{side['model']}, {precision}\n"
        f"first token {side['first_token_seconds']:.2f} s,"
        f" {side['tokens_per_second']:.1f} tokens/s\n"
        f"weights {show_bytes(side['weight_bytes'])}, peak {show_bytes(side['peak_bytes'])}"
    )


def _describe_cache(reply: Reply) -> str:
    return "{match}: cached {cached}, prefilled {prefilled}, hidden {hidden}".format(**reply.cache)


def _describe_error(error: float | None) -> str:
    if error is None:
        return "No logits could be compared."
    return f"Largest logit error {error:.2g}."


def _describe_fork(fork: Fork) -> str:
    choices = []
    for token, margin in zip(fork.tokens, fork.margins, strict=True):
        if margin is None:
            choices.append("the end")
        else:
            choices.append(f"{token!r} (margin {margin:.2g})")
    return f"Token {fork.position + 1} is {' against '.join(choices)}."


def _finding(turn: Turn) -> str:
    if not turn.same_history:
        finding = "An earlier reply differed, so the logits are not compared."
    elif turn.fork:
        finding = f"{_describe_fork(turn.fork)} {_describe_error(turn.largest_error)}"
    else:
        finding = f"Same tokens. {_describe_error(turn.largest_error)}"
    if not turn.same_decisions:
        finding += " The cache decisions differ."
    return finding


def _verdict(comparison: Comparison) -> str:
    outcomes = {True: "are identical", False: "differ"}
    return (
        f"The replies {outcomes[comparison.same_replies]}."
        f" The cache decisions {outcomes[comparison.same_decisions]}."
        f" {_describe_error(comparison.largest_error)}"
    )
