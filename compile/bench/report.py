"""What all reports share: the description of the run, and the tables."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from compile.bench.meters import MIB, Memory
from compile.bench.requests import Prompts
from runtime.device.driver import CudaError, confinement, open_driver
from runtime.package.folder import Package
from runtime.platform.sensors import read_sensors
from runtime.platform.system import is_jetson, read_board, read_processor

Column = dict[str, tuple[float | str | None, str]]
"""Each row's label, value and format. A row whose value is None is left out."""


class Setting(Struct, kw_only=True):
    """The fields that begin every report. `--json` writes a report as it is defined."""

    model: str
    hardware: str
    jetson: bool
    power_mode: str | None
    device: str
    dtype: str
    backends: list[str]
    weights_mib: float
    image_tokens: int
    text_tokens: int
    duration_seconds: float
    summary: dict[str, float] = {}
    notes: list[str] = []

    def print_heading(self) -> None:
        mode = f", power mode {self.power_mode}" if self.power_mode else ""
        print(f"\n{self.model}: {' and '.join(self.backends)}, {self.dtype}, on {self.hardware}{mode}")

    def memory_rows(self, memory: Memory) -> Column:
        return {
            "Host memory, MiB": (memory.host_mib, ".0f"),
            "  peak": (memory.host_peak_mib, ".0f"),
            f"{'Board' if self.jetson else 'GPU'} memory, MiB": (memory.gpu_mib, ".0f"),
            "  beyond the weights": (None if memory.gpu_mib is None else memory.gpu_mib - self.weights_mib, ".0f"),
            "CUDA context, MiB": (memory.context_mib, ".0f"),
            "All but the weights, MiB": (self.all_but_weights(memory), ".0f"),
        }

    def all_but_weights(self, memory: Memory) -> float | None:
        """The host, the GPU and the context together, which on a Jetson are one memory."""
        if memory.gpu_mib is None or memory.context_mib is None:
            return None
        return memory.host_mib + memory.gpu_mib + memory.context_mib - self.weights_mib


class Comparison(Setting, kw_only=True):
    """The base of a workload's report, which sets the engines beside each other and beside the floor."""

    engines: dict[str, Any] = {}
    floor: Any = None

    def summarise(self) -> dict[str, float]:
        """The figures that compare two measurements. Each appears once both have been made."""
        raise NotImplementedError

    def show(self) -> None:
        raise NotImplementedError

    def print_ending(self, figures: Mapping[str, tuple[str, str]]) -> None:
        """Prints the summary, with the label and the format that `figures` has for each name, and then the notes."""
        rows: Column = {figures[name][0]: (figures[name][1].format(value), "") for name, value in self.summary.items()}
        print_table({"": rows}, "Summary")
        for note in [*self.notes, *(note for measured in self.engines.values() for note in measured.notes)]:
            print(f"Note: {note}")


def print_table(columns: Mapping[str, Column], title: str = "") -> None:
    """Prints columns that need not have the same rows. A row that earlier columns lack follows its predecessor."""
    # Imported here, as each engine's process imports this module, and its memory is measured.
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(title, box=box.SIMPLE_HEAD)
    labels: list[str] = []
    shown = []
    for name, column in columns.items():
        if cells := {label: format(value, style) for label, (value, style) in column.items() if value is not None}:
            table.add_column(name, justify="right")
            shown.append(cells)
        at = 0
        for label in cells:
            if label not in labels:
                labels.insert(at, label)
            at = labels.index(label) + 1
    for label in labels:
        table.add_row(label, *(cells.get(label, "") for cells in shown))
    if labels:
        Console(markup=False, highlight=False, soft_wrap=True).print(table)


def weight_bytes(package: Package) -> int:
    return sum(package.manifest.files[name].size for name in package.manifest.weights)


def describe_setting(package: Package, prompts: Prompts, duration: float) -> dict[str, Any]:
    """The fields of a `Setting`."""
    manifest = package.manifest
    return {
        "model": manifest.model.title,
        "hardware": _hardware(manifest.device),
        "jetson": is_jetson(),
        "power_mode": read_sensors().power_mode,
        "device": manifest.device,
        "dtype": manifest.dtype,
        "backends": sorted({kernel.backend for kernel in manifest.kernels.values()}),
        "weights_mib": weight_bytes(package) / MIB,
        "image_tokens": prompts.image_tokens,
        "text_tokens": prompts.text_tokens,
        "duration_seconds": duration,
    }


def _hardware(device: str) -> str:
    if is_jetson():
        return read_board().name
    processor = f"{read_processor()}, {len(os.sched_getaffinity(0))} cores"
    with contextlib.suppress(CudaError):  # Each engine will report a broken driver.
        if device == "cuda" and (driver := open_driver()):
            part = f"{confinement()} multiprocessors of " if confinement() else ""
            return f"{part}{driver.describe().name} ({processor})"
    return processor
