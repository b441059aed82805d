"""A comparison, for the terminal and as one page that needs nothing else."""

import shutil
import textwrap
from dataclasses import dataclass
from html import escape
from itertools import zip_longest
from statistics import median
from typing import Any

from twinkv_common.model.sizing import show_bytes

from ..terminal import printable
from .measure import Reply, Turn

_STYLE = """
:root { color-scheme: light dark } body { font: 15px system-ui; max-width: 70em; margin: 2em auto }
table { width: 100%; table-layout: fixed; border-collapse: collapse } h2 { font-size: 1.05em }
td, th { border: 1px solid #8886; padding: .5em; vertical-align: top; text-align: left;
  white-space: pre-wrap; overflow-wrap: anywhere } mark { background: #fd6 }
"""


@dataclass
class Comparison:
    sides: list[dict[str, Any]]
    same_replies: bool
    same_decisions: bool
    largest_error: float | None
    turns: list[Turn]

    @staticmethod
    def of(sides: list[dict[str, Any]], turns: list[Turn]) -> "Comparison":
        for number, side in enumerate(sides):
            replies = [turn.replies[number] for turn in turns]
            side["first_token_seconds"] = median(reply.first_token_seconds for reply in replies)
            speeds = [reply.tokens_per_second for reply in replies if reply.tokens_per_second]
            side["tokens_per_second"] = median(speeds or [0])
        return Comparison(
            sides,
            not any(turn.fork for turn in turns),
            all(turn.same_decisions for turn in turns),
            max((t.largest_error for t in turns if t.largest_error is not None), default=None),
            turns,
        )


def text(comparison: Comparison) -> str:
    width = max((shutil.get_terminal_size().columns - 3) // 2, 20)

    def beside(*columns: str) -> list[str]:
        wrapped = (
            [
                part
                for line in printable(c).splitlines()
                for part in textwrap.wrap(line, width) or [""]
            ]
            for c in columns
        )
        return [f"{a:{width}} | {b}" for a, b in zip_longest(*wrapped, fillvalue="")]

    lines = beside(*map(_about, comparison.sides))
    for turn in comparison.turns:
        lines += ["", printable(f"> {turn.prompt}")]
        lines += beside(*(_whole(reply) for reply in turn.replies))
        lines += [*beside(*(f"[{_cache(reply)}]" for reply in turn.replies)), _finding(turn)]
    return "\n".join([*lines, "", _verdict(comparison)])


def page(comparison: Comparison) -> str:
    def row(cells: Any) -> str:
        return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"

    def marked(reply: Reply, turn: Turn) -> str:
        at = turn.fork.position if turn.fork else len(reply.tokens)
        before, there, after = (
            escape(_spell(reply.tokens[a:b])) for a, b in ((0, at), (at, at + 1), (at + 1, None))
        )
        return f"{before}<mark>{there}</mark>{after}" if there else before

    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>twinkv compare</title>',
        f"<style>{_STYLE}</style><h1>twinkv compare</h1><p>{escape(_verdict(comparison))}</p>",
        f"<table>{row(escape(_about(side)) for side in comparison.sides)}</table>",
    ]
    for turn in comparison.turns:
        parts += [
            f"<h2>{escape(turn.prompt)}</h2><table>{row(marked(r, turn) for r in turn.replies)}",
            f"{row(escape(_cache(r)) for r in turn.replies)}</table>",
            f"<p>{escape(_finding(turn))}</p>",
        ]
    return "\n".join([*parts, "</html>\n"])


def _spell(tokens: list[dict[str, Any]]) -> str:
    return b"".join(bytes(token["bytes"]) for token in tokens).decode(errors="replace")


def _whole(reply: Reply) -> str:
    """Thoughts included, since the sides may part in one."""
    return _spell(reply.tokens)


def _about(side: dict[str, Any]) -> str:
    packed = f", {side['bits']}-bit" if side["bits"] else ""
    return (
        f"{side['backend']} on {side['device']}\n{side['model']}, {side['dtype']}{packed}\n"
        f"first token {side['first_token_seconds']:.2f} s,"
        f" {side['tokens_per_second']:.1f} tokens/s\n"
        f"weights {show_bytes(side['weight_bytes'])}, peak {show_bytes(side['peak_bytes'])}"
    )


def _cache(reply: Reply) -> str:
    return "{match}: cached {cached}, prefilled {prefilled}, hidden {hidden}".format(**reply.cache)


def _error(value: float | None) -> str:
    return "No logits could be compared." if value is None else f"Largest logit error {value:.2g}."


def _finding(turn: Turn) -> str:
    decisions = "" if turn.same_decisions else " The cache decisions differ."
    if not turn.same_history:
        return f"An earlier reply differed, so the logits are not compared.{decisions}"
    if not (fork := turn.fork):
        return f"Same tokens. {_error(turn.largest_error)}{decisions}"
    a, b = (
        "the end" if margin is None else f"{token!r} (margin {margin:.2g})"
        for token, margin in zip(fork.tokens, fork.margins, strict=True)
    )
    return f"Token {fork.position + 1} is {a} against {b}. {_error(turn.largest_error)}{decisions}"


def _verdict(comparison: Comparison) -> str:
    return (
        f"The replies {'are identical' if comparison.same_replies else 'differ'}."
        f" The cache decisions {'are identical' if comparison.same_decisions else 'differ'}."
        f" {_error(comparison.largest_error)}"
    )
