"""Finds where the server's time went, from readings of its `/metrics`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from compile.bench.meters import MIB
from compile.bench.traffic.results import Inside, Stage

_PYTHON = "engine + http"
_FULL = 0.9
# More requests than wait by chance, when arrivals bunch.
_BACKLOG = 8


class Reading(NamedTuple):
    moment: float
    values: dict[tuple[str, str], float]
    """By a sample's name without its prefix, and its labels' values."""


def parse_metrics(moment: float, text: str) -> Reading:
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return Reading(
        moment, {(s.name.removeprefix("stillframe_"), ",".join(s.labels.values())): s.value for s in samples}
    )


def look_inside(readings: Sequence[Reading], window: tuple[float, float], served: float) -> Inside:
    """`served` is the requests a second in the window."""
    if not readings:
        return Inside()
    moments, last = np.array([reading.moment for reading in readings]), readings[-1].values
    steady = (window[0] <= moments) & (moments <= window[1])

    def series(name: str, label: str = "") -> np.ndarray:
        return np.array([reading.values.get((name, label), 0.0) for reading in readings])

    def peak(name: str, unit: float = 1) -> float | None:
        return float(series(name).max()) / unit if (name, "") in last else None

    def rises(name: str) -> dict[str, float]:
        return {label: float(np.ptp(series(name, label))) for known, label in last if known == name}

    def per_second(name: str, label: str = "") -> float:
        return float(np.ptp(np.interp(window, moments, series(name, label)))) / (window[1] - window[0])

    steps, pages = per_second("steps_total"), last.get(("cache_pages", "total"))
    cache = series("cache_pages", "used") / (pages or 1)
    seconds = {stage: per_second("stage_seconds_total", stage) for stage in rises("stage_seconds_total")}
    stages = _stages(seconds, last.get(("workers", ""), 1), served)
    waits = {float(edge): count for edge, count in rises("wait_seconds_bucket").items()}
    bound = min((edge for edge, count in waits.items() if count == max(waits.values()) > 0), default=math.inf)
    return Inside(
        peak_queue=peak("queue_requests"),
        peak_queue_mib=peak("queue_bytes", MIB),
        mean_batch=per_second("step_sequences_total") / steps if steps else None,
        peak_batch=peak("batch_size"),
        mean_cache=float(cache[steady].mean()) if pages and steady.any() else None,
        peak_cache=float(cache.max()) if pages else None,
        preemptions=rises("preemptions_total").get(""),
        wait_bound_ms=1e3 * bound if bound < math.inf else None,
        refusals={reason: count for reason, count in rises("refusals_total").items() if count},
        stages=stages,
        busiest=_busiest(stages, seconds.get("queue", 0)),
    )


def _stages(seconds: dict[str, float], workers: float, served: float) -> dict[str, Stage]:
    """With the sums of those that take turns: on the device, and under the interpreter's lock."""
    if not any(seconds.values()):
        return {}
    device = {name: value for name, value in seconds.items() if name.startswith("device_") and value}
    python = {name: seconds.get(name, 0.0) for name in ("engine", "http")}
    others = {name: value for name, value in seconds.items() if not name.startswith("device_") and name not in python}
    every = {**others, "device": sum(device.values()), **device, _PYTHON: sum(python.values()), **python}
    return {
        name: Stage(
            None if name == "queue" else value / (workers if name == "prepare" else 1),
            1e3 * value / served if served else None,
        )
        for name, value in every.items()
    }


def _busiest(stages: dict[str, Stage], waiting: float) -> str | None:
    """The first on a request's way that is full, or else the fullest. `waiting` is the queue's mean length.

    A device that is starved of prompts stays busy with small batches. On a CPU, its time is the engine's too.
    One that idles behind a queue waits for the interpreter's lock, which `prepare` also holds for some of its time.
    """
    busy = {name: stages[name].busy or 0 for name in ("http", "prepare", "device", _PYTHON) if name in stages}
    otherwise = _PYTHON if waiting > _BACKLOG else max(busy, key=busy.__getitem__, default=None)
    return next((name for name in busy if busy[name] >= _FULL), otherwise)
