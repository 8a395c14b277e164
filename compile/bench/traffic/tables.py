"""Prints the load mode's report."""

from rich.console import Console

from compile.bench.layout import Cells, format_cells, print_columns, print_heading
from compile.bench.traffic.results import Report, Run, Spread, Verdict

_COLUMNS = 3  # As many as fit a terminal of 80.


def show(report: Report, console: Console) -> None:
    print_heading(console, report)
    console.print(f"{report.text_tokens} text tokens in and {report.new_tokens} out")
    for verdict in report.verdicts:
        runs = {n: run for n, run in enumerate(report.runs, 1) if run.image == verdict.image}
        columns = [(f"#{n}: {run.rate:g}/s", _column(report, run)) for n, run in runs.items()]
        title = f"{_name(verdict.image)}, {next(iter(runs.values())).image_tokens} tokens" if verdict.image else ""
        for first in range(0, len(columns), _COLUMNS):
            print_columns(console, dict(columns[first : first + _COLUMNS]), title)
    for verdict in report.verdicts:
        console.print(f"{report.model}, {_name(verdict.image)}: {_describe_verdict(report, verdict)}")
        for run in report.runs:
            if run.image == verdict.image and run.refused and run.accepted and verdict.peak_per_second:
                console.print(f"  {_describe_overload(run, verdict.peak_per_second)}")
    for note in [*report.notes, *(note for run in report.runs for note in _notes(run))]:
        console.print(f"Note: {note}")


def name_run(image: tuple[int, int] | None, rate: float) -> str:
    return f"{_name(image)} at {rate:g} a second"


def describe_run(run: Run) -> str:
    medians = {"first token": run.first_token, "token": run.per_token}
    return ", ".join(
        [
            "held" if run.held else "not held",
            f"served {run.steady_requests_per_second:.1f} a second",
            f"{run.refused} refused",
            f"{run.failed} failed",
            *(f"median {name} {spread.median:.1f} ms" for name, spread in medians.items() if spread),
        ]
    )


def _name(image: tuple[int, int] | None) -> str:
    return f"{image[0]}×{image[1]}" if image else "text"


def _describe_verdict(report: Report, verdict: Verdict) -> str:
    held, lost = verdict.highest_held, verdict.lowest_not_held
    said = f"the highest rate held is {held:g} a second." if held else "no rate was held."
    run = next(r for r in report.runs if (r.image, r.rate, r.held) == (verdict.image, lost or held, not lost))
    if lost:
        said += f" Offered {lost:g}, it served {run.steady_requests_per_second:.1f}."
    if verdict.limit:
        stages = run.inside.stages
        said += f" The {'limit' if lost else 'busiest stage'} is {verdict.limit}, {stages[verdict.limit].busy:.0%} busy"
        if parts := [name for name in stages if name.startswith(f"{verdict.limit}_")]:
            said += f", most of all in {max(parts, key=lambda name: stages[name].busy or 0)}"
        said += "."
    return said


def _describe_overload(run: Run, peak: float) -> str:
    said = (
        f"At {run.rate:g}, it kept {run.steady_requests_per_second / peak:.0%} of its peak of {peak:.1f} a second, "
        f"and {run.refused} of {run.offered} got 429."
    )
    if run.inside.wait_bound_ms:
        said += f" The accepted started within {run.inside.wait_bound_ms / 1e3:g} s."
    if len(run.memory) == 3:  # The queue fills in the first half.
        _, middle, end = run.memory
        said += f" In the second half, memory moved by {end.host_mib - middle.host_mib:+.0f} MiB on the host"
        if middle.gpu_mib is not None and end.gpu_mib is not None:
            said += f" and {end.gpu_mib - middle.gpu_mib:+.0f} on the GPU"
        said += "."
    return said


def _notes(run: Run) -> list[str]:
    notes = [f"{count} failed. {cause}" for cause, count in run.failures.items()]
    if run.client_limited:
        notes.append(
            f"The client was a limit: its p99 was {run.sent_late.p99:.0f} ms late, and it took {run.client_busy:.0%} "
            "of a core. Stop other programs, or raise --clients."
        )
    if run.inside.preemptions or (run.inside.peak_cache or 0) > 0.95:
        notes.append("The cache was full. Rebuild with a larger shapes.cache_tokens.")
    if run.whole_reply and run.whole_reply.median > 1e3 * run.window[0]:
        notes.append("Replies took over half the run, so it had no steady state. Raise --duration.")
    return [f"{name_run(run.image, run.rate)}: {note}" for note in notes]


def _column(report: Report, run: Run) -> dict[str, str]:
    inside = run.inside
    cells: Cells = {
        "Seconds": (run.seconds, "g"),
        "Offered": (run.offered, "d"),
        "  accepted": (run.accepted, "d"),
        "  refused": (run.refused, "d"),
        **{f"    for {reason}": (count, ".0f") for reason, count in inside.refusals.items()},
        "  failed": (run.failed, "d"),
        "Steady state: offered a second": (run.steady_offered_per_second, ".2f"),
        "  served a second": (run.steady_requests_per_second, ".2f"),
        "  output tokens a second": (run.steady_tokens_per_second, ".0f"),
        "Whole run: requests a second": (run.requests_per_second, ".2f"),
        "  and output tokens": (run.tokens_per_second, ".0f"),
        **_spread_cells("First token", run.first_token),
        "  first token, longest": (run.first_token.most if run.first_token else None, ".1f"),
        **_spread_cells("Per token", run.per_token),
        **_spread_cells("Inter-token", run.inter_token),
        **_spread_cells("Refusal", run.refusal),
        "Longest wait to start, under ms": (inside.wait_bound_ms, ".0f"),
        "Waiting, second quarter": (run.waiting[1], ".1f"),
        "  last quarter": (run.waiting[3], ".1f"),
        "Peak queue": (inside.peak_queue, ".0f"),
        "  MiB": (inside.peak_queue_mib, ".1f"),
        "Mean batch": (inside.mean_batch, ".1f"),
        "  peak batch": (inside.peak_batch, ".0f"),
        "Cache in use": (inside.mean_cache, ".0%"),
        "  peak cache": (inside.peak_cache, ".0%"),
        "  preemptions": (inside.preemptions, ".0f"),
        "Sent late, p99 ms": (run.sent_late.p99, ".1f"),
        "  busiest client": (run.client_busy, ".0%"),
    }
    for moment, memory in zip(("start", "middle", "end"), run.memory, strict=False):
        cells[f"Host MiB, {moment}"] = (memory.host_mib, ".0f")
    for moment, memory in zip(("start", "middle", "end"), run.memory, strict=False):
        cells[f"{'Board' if report.jetson else 'GPU'} MiB, {moment}"] = (memory.gpu_mib, ".0f")
    stages = {
        f"  {name}": " ".join(format_cells({"busy": (stage.busy, ".0%"), "ms": (stage.ms, "6.1f")}).values())
        for name, stage in inside.stages.items()
    }
    heading = {"Stages: busy, ms a request": ""} if stages else {}
    return {"Held": "yes" if run.held else "no", **format_cells(cells), **heading, **stages}


def _spread_cells(name: str, spread: Spread | None) -> Cells:
    if spread is None:
        return {}
    return {
        f"{name}, mean ms": (spread.mean, ".1f"),
        f"  {name.lower()}, median": (spread.median, ".1f"),
        f"  {name.lower()}, p99": (spread.p99, ".1f"),
    }
