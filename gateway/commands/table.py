"""Rows as aligned text."""

from collections.abc import Mapping, Sequence

from gateway.runtime.logs import printable


def table(rows: Sequence[Mapping[str, object]], if_empty: str) -> list[str]:
    if not rows:
        return [if_empty]
    cells = [
        list(rows[0]),
        *(["-" if cell is None else printable(str(cell)) for cell in row.values()] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
