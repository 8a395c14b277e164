"""Runs the engines one after another, each in a process of its own. This process never imports torch."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from compile.bench.generation.results import Report as GenerationReport
from compile.bench.generation.trial import Trial as GenerationTrial
from compile.bench.meters import MIB
from compile.bench.results import Report as ScoringReport
from compile.bench.trial import Trial as ScoringTrial
from compile.bench.trial import last_lines, weight_bytes
from compile.children import Children
from compile.progress import Progress
from compile.steps import Step
from runtime.board.driver import CudaError, open_driver
from runtime.board.sensors import read_sensors
from runtime.board.system import is_jetson, read_board, read_processor
from runtime.errors import StillframeError
from runtime.memory import available_bytes, gigabytes
from runtime.package.folder import Package

Trial = ScoringTrial | GenerationTrial
Report = ScoringReport | GenerationReport

# The quick ones come first, so that a run that is cut short has the most to show.
ENGINES = ("stillframe", "http", "floor", "transformers", "compiled")
# What each baseline takes on the host beside its weights. A board that runs out may hang, so it is not left to try.
_BASELINE_BYTES = {"transformers": 1_800_000_000, "compiled": 2_500_000_000}
_LOG_LINES = 25
_find_checkpoint = Step("bench.baseline", "find_checkpoint")


def run_engines(trial: Trial, names: Sequence[str], progress: Progress) -> Iterator[Report]:
    """Yields the report so far, before the first engine and after each. One that fails becomes a note."""
    report = trial.begin(**describe_setting(trial.package, trial.duration))
    yield report
    with tempfile.TemporaryDirectory(prefix="stillframe-bench-") as work:
        for name in (name for name in ENGINES if name in names):
            children = Children(Path(work, f"{name}.log"))
            children.log.touch()
            with progress.step(f"Measuring {name}"):
                try:
                    _run(name, trial, children, report)
                except Exception as error:  # Whatever it is, the other engines' figures are still wanted.
                    report.notes.append(f"{name} was skipped. {error}")
                    progress.note("\n".join([*last_lines(children.log, _LOG_LINES), report.notes[-1]]))
            report.summary = step(trial, "summary", "summarise")(report)
            yield report


def step(trial: Trial, module: str, function: str) -> Step:
    """The two kinds of benchmark have modules and functions of the same names."""
    return Step(f"bench.generation.{module}" if isinstance(trial, GenerationTrial) else f"bench.{module}", function)


def _run(name: str, trial: Trial, children: Children, report: Report) -> None:
    def alone(work: Step, *arguments: Any) -> Any:
        try:
            with children.pool() as pool:
                return children.submit(pool, work, *arguments).result()
        except BrokenProcessPool:
            raise StillframeError("Its process crashed or was killed, most often for lack of memory.") from None

    if name == "floor":
        report.floor = alone(step(trial, "floor", "measure"), trial)
        return
    if name == "stillframe":
        measured = alone(step(trial, "in_process", "measure"), trial, time.monotonic())
    elif name == "http":
        measured = step(trial, "over_http", "measure")(trial, children)
    else:
        _check_memory(trial, _BASELINE_BYTES[name])
        checkpoint = children.log.with_name("checkpoint")
        if not checkpoint.exists():  # Both baselines share it.
            checkpoint.symlink_to(alone(_find_checkpoint, trial.package, checkpoint.with_name("random")))
        measured = alone(step(trial, "baseline", "measure"), trial, checkpoint, name == "compiled", time.monotonic())
    report.engines[name] = measured


def _check_memory(trial: Trial, needed: int) -> None:
    if trial.package.manifest.device == "cpu" or is_jetson():
        needed += weight_bytes(trial.package)
    if needed > (free := available_bytes()):
        raise StillframeError(
            f"It needs about {gigabytes(needed)} of memory, and {gigabytes(free)} is free. Stop other programs."
        )


def describe_setting(package: Package, duration: float) -> dict[str, Any]:
    """The fields of a `Setting` that no request decides."""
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
        "duration_seconds": duration,
    }


def _hardware(device: str) -> str:
    if is_jetson():
        return read_board().name
    processor = f"{read_processor()}, {len(os.sched_getaffinity(0))} cores"
    with contextlib.suppress(CudaError):  # Each engine will report a broken driver.
        if device == "cuda" and (driver := open_driver()):
            return f"{driver.describe().name} ({processor})"
    return processor
