"""The parts that every printed report has."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from rich import box
from rich.console import Console
from rich.table import Table

from compile.bench.results import Memory, Setting

Cells = dict[str, tuple[float | None, str]]
"""Each row's value and format. A row with no value is left out."""


class Noted(Protocol):
    notes: list[str]


def print_heading(console: Console, report: Setting) -> None:
    mode = f", power mode {report.power_mode}" if report.power_mode else ""
    console.print(f"\n{report.model}: {' and '.join(report.backends)}, {report.dtype}, on {report.hardware}{mode}")


def print_ending(
    console: Console, report: Setting, figures: Mapping[str, tuple[str, str]], engines: Iterable[Noted]
) -> None:
    """The summary, by each figure's label and format, and then the notes."""
    summary = {figures[name][0]: figures[name][1].format(value) for name, value in report.summary.items()}
    print_columns(console, {"": summary}, "Summary")
    for note in [*report.notes, *(note for measured in engines for note in measured.notes)]:
        console.print(f"Note: {note}")


def memory_cells(report: Setting, memory: Memory) -> Cells:
    return {
        "Host memory, MiB": (memory.host_mib, ".0f"),
        "  peak": (memory.host_peak_mib, ".0f"),
        f"{'Board' if report.jetson else 'GPU'} memory, MiB": (memory.gpu_mib, ".0f"),
        "  beyond the weights": (None if memory.gpu_mib is None else memory.gpu_mib - report.weights_mib, ".0f"),
    }


def format_cells(cells: Cells) -> dict[str, str]:
    return {label: format(value, style) for label, (value, style) in cells.items() if value is not None}


def print_columns(console: Console, columns: dict[str, dict[str, str]], title: str = "") -> None:
    """Each column maps the labels of its rows to its cells. A row that earlier columns lack keeps its neighbour."""
    columns = {name: cells for name, cells in columns.items() if cells}
    labels: list[str] = []
    for cells in columns.values():
        at = 0
        for label in cells:
            if label not in labels:
                labels.insert(at, label)
            at = labels.index(label) + 1
    table = Table(title, box=box.SIMPLE_HEAD)
    for name in columns:
        table.add_column(name, justify="right")
    for label in labels:
        table.add_row(label, *(cells.get(label, "") for cells in columns.values()))
    if labels:
        console.print(table)
