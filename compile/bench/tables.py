"""A report, for people."""

from rich.console import Console

from compile.bench.layout import Cells, format_cells, memory_cells, print_columns, print_ending, print_heading
from compile.bench.results import Measured, Report
from compile.bench.summary import FIGURES

_STAGES = {"decode": "JPEG decoding", "prepare": "prompt and resizing", "device": "device, or forward"}


def show(report: Report, console: Console) -> None:
    print_heading(console, report)
    console.print(
        f"A new {report.image[0]}x{report.image[1]} JPEG ({report.image_tokens} tokens) and {report.text_tokens} "
        f"tokens of text a request, sustained for {report.duration_seconds:g} s"
    )
    if floor := report.floor:
        console.print(
            f"Floor: {floor.tflop:.3g} TFLOP at {floor.tflops:.3g} TFLOP/s ({floor.matrix_size}³) is {floor.ms:.2f} ms"
        )
    print_columns(console, {name: _engine(report, measured) for name, measured in report.engines.items()})
    for measured in report.engines.values():
        if reuse := measured.reuse.items():
            ends = {name.replace("_", " "): f"{run.p50_ms:.2f}" for name, run in reuse}
            device = {name.replace("_", " "): f"{run.stages_ms['device']:.2f}" for name, run in reuse}
            print_columns(console, {"p50, ms": ends, "device, ms": device}, "Reuse")
        if soak := measured.soak:
            readings = {"host, MiB": soak.host_mib, "GPU, MiB": soak.gpu_mib}
            columns = {
                name: {f"after {n}/{len(values) - 1}": f"{value:.1f}" for n, value in enumerate(values)}
                for name, values in readings.items()
            }
            print_columns(console, columns, f"Soak of {soak.requests} requests")
    print_ending(console, report, FIGURES, report.engines.values())


def _engine(report: Report, measured: Measured) -> dict[str, str]:
    alone, run, memory = measured.alone, measured.sustained, measured.memory
    stages = {
        f"  {_STAGES.get(name) or name.replace('device.', '  ')}": (ms, ".2f") for name, ms in alone.stages_ms.items()
    }
    share = report.floor.ms * run.qps / 1e3 if report.floor else None
    cells: Cells = {
        "Sustained QPS": (run.qps, ".2f"),
        f"  first {run.window}": (run.first_qps, ".2f"),
        f"  last {run.window}": (run.last_qps, ".2f"),
        "  of the floor's": (share, ".0%"),
        "  clients": (run.clients, "d"),
        "  mean watts": (run.watts, ".1f"),
        "  hottest, °C": (run.celsius, ".1f"),
        "One at a time: requests": (alone.requests, "d"),
        "  p99, ms": (alone.p99_ms, ".2f"),
        "  p50, ms": (alone.p50_ms, ".2f"),
        **stages,
        "Start to first answer, s": (measured.startup_seconds, ".1f"),
        **memory_cells(report, memory),
    }
    return format_cells(cells) | {"Imports torch": "yes" if memory.torch_imported else "no"}
