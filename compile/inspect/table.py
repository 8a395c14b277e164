"""Rows that show themselves as a table, in a terminal and in a notebook."""

import html
from typing import Any


class Table(list[dict[str, Any]]):
    """A list of dicts with the same keys, as `pandas.DataFrame` takes."""

    def __str__(self) -> str:
        lines = self._cells()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.ljust if isinstance(value, str) else str.rjust for row in self[:1] for value in row.values()]
        return "\n".join(
            "  ".join(pad(cell, width) for cell, width, pad in zip(line, widths, pads, strict=True)).rstrip()
            for line in lines
        )

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag} style='text-align: left'>{html.escape(cell)}</{tag}>" for cell in line)
            for n, line in enumerate(self._cells())
            for tag in ["td" if n else "th"]
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"

    def _cells(self) -> list[list[str]]:
        return [list(self[0]), *([_cell(value) for value in row.values()] for row in self)] if self else []


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)
