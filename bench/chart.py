"""Draws the CPU figures as an SVG bar chart, in colours that show on light and dark pages."""

import statistics
from html import escape

from bench.errors import BenchError
from bench.report import Row, Table

# Workload: heading, unit, and microseconds in the unit.
PANELS = {
    "long": ("CPU for a turn at 100k tokens", "ms", 1000),
    "streams": ("CPU for a streamed event", "µs", 1),
}

_WIDTH, _BARS_X, _BARS_WIDTH, _ROW_HEIGHT, _BAR_HEIGHT = 640, 180, 380, 22, 14
_INK, _PEER, _RELAY, _REST = "#777f89", "#9aa2ac", "#2f7de1", "#8ab8f2"
_OFF_SCALE = 4  # a bar this many times the median is broken off, or it would flatten the others


def draw(tables: list[Table]) -> str:
    # Of a workload's tables the last counts: for long sessions, that of the turns at full length.
    chosen = {table.workload: table for table in tables if table.workload in PANELS and table.rows}
    if not chosen:
        raise BenchError(f"there are no figures for the workload {' or '.join(PANELS)}")
    shapes, y = [], 6
    for workload, table in chosen.items():
        heading, unit, unit_us = PANELS[workload]
        shapes.append(_text(8, y, f"{heading} (less is better)", 'font-weight="600" font-size="14"'))
        costs = [row.cpu_us for row in table.rows]
        full_us = max(cost for cost in costs if cost <= _OFF_SCALE * statistics.median(costs))
        full_us *= 1 if full_us == max(costs) else 1.25
        for row in table.rows:
            y += _ROW_HEIGHT
            shapes += _bar(row, y, full_us, f"{row.cpu_us / unit_us:,.1f} {unit}")
        y += _ROW_HEIGHT + 12
    for x, colour, label in [
        (_BARS_X, _RELAY, "Pane's relay"),
        (_BARS_X + 120, _REST, "its other processes"),
    ]:
        shapes += [_box(x, y, _BAR_HEIGHT, colour), _text(x + _BAR_HEIGHT + 6, y, label)]
    height = y + _ROW_HEIGHT
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" role="img" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="system-ui, sans-serif" font-size="13" fill="{_INK}">'
    )
    return "\n".join([opening, "<title>CPU time of each gateway</title>", *shapes, "</svg>\n"])


def _bar(row: Row, y: int, full_us: float, figure: str) -> list[str]:
    width = _BARS_WIDTH * min(1, row.cpu_us / full_us)
    relay_us = row.cpu_us_by_process.get("relay")
    colour = _PEER if relay_us is None else _REST
    shapes = [_text(_BARS_X - 8, y, row.gateway, 'text-anchor="end"')]
    if row.cpu_us > full_us:
        shapes.append(_box(_BARS_X, y, width - 30, colour))
        shapes += [_box(_BARS_X + width - inset, y, 6, colour) for inset in (26, 16, 6)]
    else:
        shapes.append(_box(_BARS_X, y, width, colour))
    if relay_us is not None:
        shapes.append(_box(_BARS_X, y, min(width, _BARS_WIDTH * relay_us / full_us), _RELAY))
    return [*shapes, _text(_BARS_X + width + 6, y, figure)]


def _box(x: float, y: int, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_BAR_HEIGHT}" fill="{colour}"/>'


def _text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + _BAR_HEIGHT - 2}" {style}>{escape(words, quote=False)}</text>'
