"""A run's figures as an SVG bar chart. Each work has its own scale, and a line shows the range."""

from html import escape
from statistics import median

from rich.console import Console
from rich.text import Text

from .report import Results, one_line, show_number

_COLOURS = ("#2166ac", "#d6604d", "#4d9221", "#8073ac", "#e08214", "#777777")
# Longer texts are wrapped and never cut, since two names may differ in any one character.
_NAME_COLUMNS = 33
_HEADING_COLUMNS = 90
# The rest is in pixels.
_WIDTH = 720
_BARS_LEFT = 270
_LONGEST_BAR = 380
_TITLE_HEIGHT = 22
_BAR_HEIGHT = 17
_LINE_HEIGHT = 14


def chart(results: Results) -> str:
    heading = _wrapped(f"{results.model}: {results.machine}", _HEADING_COLUMNS)
    elements = _lines(heading, x=10, y=_TITLE_HEIGHT, bold=True)
    y = 20 + _LINE_HEIGHT * len(heading)
    for title, row in results.rows.items():
        largest = max((value for cell in row.cells.values() for value in cell.values), default=0)
        if not largest:
            continue
        better = "more" if row.more_is_better else "less"
        y += _TITLE_HEIGHT
        elements.append(_text(f"{title} ({row.unit}; {better} is better)", x=10, y=y, bold=True))
        for number, (name, why_absent) in enumerate(results.contestants.items()):
            y += _BAR_HEIGHT
            name_lines = _wrapped(name, _NAME_COLUMNS)
            elements += _lines(name_lines, x=20, y=y)
            values = row.cell(name).values
            if values:
                elements += _bar(values, largest, y=y, colour=_COLOURS[number % len(_COLOURS)])
            elif why_absent:
                elements.append(_text("not run", x=_BARS_LEFT, y=y))
            else:
                elements.append(_text("no figure", x=_BARS_LEFT, y=y))
            if len(name_lines) > 1:
                y += _LINE_HEIGHT * (len(name_lines) - 1) + _LINE_HEIGHT // 2
    height = y + 16
    # In a font of fixed width, a count of columns says whether a line fits.
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        f' viewBox="0 0 {_WIDTH} {height}" font-size="12" font-family="monospace">'
        '<rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *elements, "</svg>"])


def _bar(values: list[float], largest: float, *, y: int, colour: str) -> list[str]:
    """A bar to the median, a line over the range, and the median as a number."""
    low = _LONGEST_BAR * min(values) / largest
    middle = _LONGEST_BAR * median(values) / largest
    high = _LONGEST_BAR * max(values) / largest
    return [
        f'<rect x="{_BARS_LEFT}" y="{y - 11}" width="{middle:.0f}" height="13" fill="{colour}"/>',
        f'<path d="M{_BARS_LEFT + low:.0f} {y - 4}H{_BARS_LEFT + high:.0f}" stroke="black"/>',
        _text(show_number(median(values)), x=_BARS_LEFT + round(high) + 6, y=y),
    ]


def _wrapped(text: str, columns: int) -> list[str]:
    return [line.plain for line in Text(one_line(text)).wrap(Console(), columns)]


def _lines(lines: list[str], *, x: int, y: int, bold: bool = False) -> list[str]:
    return [_text(line, x=x, y=y + _LINE_HEIGHT * n, bold=bold) for n, line in enumerate(lines)]


def _text(content: str, *, x: int, y: int, bold: bool = False) -> str:
    attributes = f'x="{x}" y="{y}"'
    if bold:
        attributes += ' font-weight="bold"'
    return f"<text {attributes}>{escape(one_line(content))}</text>"
