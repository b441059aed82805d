"""A run's figures as an SVG bar chart. Each work has its own scale, and a line shows the range."""

from html import escape
from statistics import median

from .report import Results, one_line, show_number

_COLOURS = ("#2166ac", "#d6604d", "#4d9221", "#8073ac", "#e08214", "#777777")
_LONGEST_NAME = 37  # in characters
# The rest is in pixels.
_WIDTH = 720
_BARS_LEFT = 270
_LONGEST_BAR = 380
_TITLE_HEIGHT = 22
_BAR_HEIGHT = 17


def chart(results: Results) -> str:
    elements = [_text(f"{results.model}: {results.machine}", x=10, y=_TITLE_HEIGHT, bold=True)]
    y = 34
    for title, row in results.rows.items():
        largest = max((value for cell in row.cells.values() for value in cell.values), default=0)
        if not largest:
            continue
        better = "more" if row.more_is_better else "less"
        y += _TITLE_HEIGHT
        elements.append(_text(f"{title} ({row.unit}; {better} is better)", x=10, y=y, bold=True))
        for number, (name, why_absent) in enumerate(results.contestants.items()):
            y += _BAR_HEIGHT
            elements.append(_text(_shortened(name), x=20, y=y))
            values = row.cell(name).values
            if values:
                elements += _bar(values, largest, y=y, colour=_COLOURS[number % len(_COLOURS)])
            elif why_absent:
                elements.append(_text("not run", x=_BARS_LEFT, y=y))
            else:
                elements.append(_text("no figure", x=_BARS_LEFT, y=y))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 16}" font-size="12"'
        ' font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>'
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


def _shortened(name: str) -> str:
    if len(name) <= _LONGEST_NAME:
        return name
    return name[: _LONGEST_NAME - 1] + "…"


def _text(content: str, *, x: int, y: int, bold: bool = False) -> str:
    attributes = f'x="{x}" y="{y}"'
    if bold:
        attributes += ' font-weight="bold"'
    return f"<text {attributes}>{escape(one_line(content))}</text>"
