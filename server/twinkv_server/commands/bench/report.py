"""A run's figures, as a Markdown table and as a chart."""

from dataclasses import dataclass, field
from html import escape
from statistics import median

from ..terminal import printable
from .works import SPEED

_COLOURS = ("#2166ac", "#d6604d", "#4d9221", "#8073ac", "#e08214", "#777777")


@dataclass
class Cell:
    values: list[float] = field(default_factory=list)  # one for each round
    bytes_per_second: list[float] = field(default_factory=list)
    failure: str = ""


@dataclass
class Row:
    unit: str
    cells: dict[str, Cell] = field(default_factory=dict)  # by contestant


@dataclass
class Results:
    model: str
    machine: str
    bandwidth: float  # bytes a second
    rounds: int
    contestants: dict[str, str]  # with the reason, for one that was not run
    rows: dict[str, Row]


def table(results: Results) -> str:
    first, *others = results.contestants
    lines = [["Work", *results.contestants, *(f"lead over {name}" for name in others)]]
    notes = [f"{name} was not run: {why}." for name, why in results.contestants.items() if why]
    for title, row in results.rows.items():
        line = [f"{title} ({row.unit})" if row.unit else title]
        for name, absent in results.contestants.items():
            cell = row.cells.get(name, Cell())
            line.append(
                "not run" if absent else _spread(cell.values) or "failed" * bool(cell.failure)
            )
            if cell.bytes_per_second:
                line[-1] += f" [{median(cell.bytes_per_second) / results.bandwidth:.0%}]"
            if cell.failure:
                notes.append(f"{name}, {title}: {cell.failure}")
        lines.append(line + [_spread(_leads(row, first, name)) for name in others])
    lines = [[_plain(text).replace("|", "\\|") for text in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    heading = (
        f"{results.model} on {results.machine}. Median (range) of {results.rounds} rounds,"
        f" [share of the measured memory bandwidth, {results.bandwidth / 1e9:.1f} GB/s]."
        + f" A lead above 1 favours {first}."
        * bool(others)
    )
    body = ("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
    return "\n".join([_plain(heading), "", *body, *(f"\n{_plain(note)}" for note in notes)])


def chart(results: Results) -> str:
    """SVG. Each work has a scale of its own, and a whisker shows the range."""
    parts, y = [_text(10, 22, f"{results.model}: {results.machine}", bold=True)], 34
    for title, row in results.rows.items():
        if not (longest := max((v for c in row.cells.values() for v in c.values), default=0)):
            continue
        better = "more" if row.unit == SPEED else "less"
        parts.append(_text(10, y := y + 22, f"{title} ({row.unit}; {better} is better)", bold=True))
        for number, (name, absent) in enumerate(results.contestants.items()):
            values, y = row.cells.get(name, Cell()).values, y + 17
            parts.append(_text(20, y, name if len(name) < 38 else f"{name[:36]}…"))
            if not values:
                parts.append(_text(270, y, "not run" if absent else "no figure"))
                continue
            low, middle, high = (380 * f(values) / longest for f in (min, median, max))
            parts += [
                f'<rect x="270" y="{y - 11}" width="{middle:.0f}" height="13"'
                f' fill="{_COLOURS[number % len(_COLOURS)]}"/>',
                f'<path d="M{270 + low:.0f} {y - 4}H{270 + high:.0f}" stroke="black"/>',
                _text(276 + round(high), y, _number(median(values))),
            ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y + 16}" font-size="12"'
        f' font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>"
    )


def _leads(row: Row, first: str, other: str) -> list[float]:
    """Round by round, since the machine's speed drifts."""
    ours, theirs = (row.cells.get(name, Cell()).values for name in (first, other))
    pairs = zip(ours, theirs, strict=False)
    return [a / b if row.unit == SPEED else b / a for a, b in pairs if a and b]


def _spread(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(_number, values))
    return f"{_number(median(values))} ({_number(min(values))}-{_number(max(values))})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _plain(text: str) -> str:
    return " ".join(printable(text).split())


def _text(x: int, y: int, content: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' * bold
    return f'<text x="{x}" y="{y}"{weight}>{escape(_plain(content))}</text>'
