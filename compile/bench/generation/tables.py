"""A report, for people."""

from rich.console import Console

from compile.bench.generation.results import Measured, Pace, Report
from compile.bench.generation.summary import FIGURES
from compile.bench.layout import Cells, format_cells, memory_cells, print_columns, print_ending, print_heading
from compile.bench.meters import MIB


def show(report: Report, console: Console) -> None:
    print_heading(console, report)
    frame = f"{report.image[0]}x{report.image[1]} JPEG ({report.image_tokens} tokens) and " if report.image else ""
    console.print(f"Each request: a new {frame}text of {report.text_tokens} tokens, and {report.new_tokens} in reply")
    greedy = [] if report.sampling.get("temperature") else ["greedy"]
    sampling = ", ".join([*greedy, *(f"{name} {value:g}" for name, value in report.sampling.items())])
    console.print(f"Sampling, the package's default: {sampling}")
    if floor := report.floor:
        console.print(
            f"Floor: {floor.weight_bytes / 1e6:.1f} MB of weights and {floor.cache_bytes / 1e6:.1f} MB of cache at "
            f"{floor.gb_per_second:.1f} GB/s ({floor.method}) is {floor.ms:.3f} ms a token"
        )
    print_columns(console, {name: _engine(report, measured) for name, measured in report.engines.items()})
    prompt = f"{tokens} tokens of text alone" if (tokens := report.batch_text_tokens) else "the same request"
    for name, measured in report.engines.items():
        columns = {str(pace.batch): _batch(pace, measured.batches[0]) for pace in measured.batches}
        print_columns(console, columns, f"{name}: batches of {prompt}")
    print_ending(console, report, FIGURES, report.engines.values())


def _engine(report: Report, measured: Measured) -> dict[str, str]:
    first, later, alone, gpu = measured.first_token, measured.follow_up, measured.alone, measured.memory.gpu_mib
    cells: Cells = {
        "Tokens a second": (alone.tokens_per_second, ".1f"),
        "  ms a token": (alone.ms_per_token, ".3f"),
        **{f"    on the device: {kind}": (ms, ".3f") for kind, ms in alone.device_ms.items()},
        "  ms above the floor": (alone.ms_per_token - report.floor.ms if report.floor else None, ".3f"),
        "  share of the floor": (report.floor.ms / alone.ms_per_token if report.floor else None, ".0%"),
        "  replies": (alone.rounds, "d"),
        "  tokens in each": (alone.new_tokens, "d"),
        "First token: requests": (first.requests, "d"),
        "  p99, ms": (first.p99_ms, ".2f"),
        "  p50, ms": (first.p50_ms, ".2f"),
        **{f"    device: {kind}": (ms, ".2f") for kind, ms in first.device_ms.items()},
        "A follow-up's first token: p50, ms": (later.p50_ms if later else None, ".2f"),
        "  of its prompt, cached": (later.cached_tokens / later.prompt_tokens if later else None, ".0%"),
        "Start to first token, s": (measured.startup_seconds, ".1f"),
        **memory_cells(report, measured.memory),
        "  in all, GB": (None if gpu is None else gpu * MIB / 1e9, ".2f"),
    }
    return format_cells(cells)


def _batch(pace: Pace, one: Pace) -> dict[str, str]:
    cells: Cells = {
        "Tokens a second": (pace.tokens_per_second, ".1f"),
        "  over batch 1's": (pace.tokens_per_second / one.tokens_per_second, ".2f"),
        "ms a token": (pace.ms_per_token, ".3f"),
        **{f"  on the device: {kind}": (ms, ".3f") for kind, ms in pace.device_ms.items()},
        "First token: p50, ms": (pace.first_token.p50_ms, ".2f"),
        "  p99, ms": (pace.first_token.p99_ms, ".2f"),
    }
    return format_cells(cells)
