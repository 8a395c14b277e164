"""Keeps an engine busy from several threads, and sums up its times."""

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from compile.bench.results import Run
from runtime.board.sensors import Sensors, read_sensors
from runtime.board.system import is_jetson

Ask = Callable[[int], dict[str, float]]
"""Makes request number n, and returns the seconds of its stages."""

_FEWEST = 3
_WARM_UP = 3
_SENSOR_SECONDS = 0.5


class Sample(NamedTuple):
    start: float
    end: float
    stages: dict[str, float]


def warm_up(ask: Ask) -> None:
    for n in range(_WARM_UP):
        ask(n)


def repeat(ask: Ask, seconds: float, clients: int = 1, fewest: int = _FEWEST) -> Run:
    """Each client asks again as soon as it has an answer, until both `seconds` and `fewest` requests are reached.

    The calling thread is one of the clients: torch keeps caches for each thread, which a new one would have to fill.
    """
    numbers, stop = itertools.count(), threading.Event()
    deadline = time.perf_counter() + seconds
    samples: list[Sample] = []
    readings: list[Sensors] = []

    def client() -> None:
        try:
            while not stop.is_set() and ((n := next(numbers)) < fewest or time.perf_counter() < deadline):
                start = time.perf_counter()
                stages = ask(n)
                samples.append(Sample(start, time.perf_counter(), stages))
        finally:
            stop.set()

    def watch() -> None:
        while is_jetson() and not stop.wait(_SENSOR_SECONDS):
            readings.append(read_sensors())

    with ThreadPoolExecutor(clients) as pool:
        others = [pool.submit(watch), *(pool.submit(client) for _ in range(clients - 1))]
        client()
    for other in others:
        other.result()
    return summarise(samples, readings, clients, seconds)


def alternate(asks: Mapping[str, Ask], seconds: float) -> dict[str, Run]:
    """Makes one request of each kind in turn, so that a machine whose speed drifts slows all of them alike."""
    for ask in asks.values():
        warm_up(ask)
    samples: dict[str, list[Sample]] = {name: [] for name in asks}
    numbers, deadline = itertools.count(), time.perf_counter() + seconds
    while (n := next(numbers)) < _FEWEST or time.perf_counter() < deadline:
        for name, ask in asks.items():
            start = time.perf_counter()
            stages = ask(n)
            clock = samples[name][-1].end if n else 0.0  # Each kind has its own, so that its rate leaves the rest out.
            samples[name].append(Sample(clock, clock + time.perf_counter() - start, stages))
    return {name: summarise(found, [], 1, seconds / len(asks)) for name, found in samples.items()}


def summarise(samples: Sequence[Sample], readings: Sequence[Sensors], clients: int, seconds: float) -> Run:
    ends = np.sort([sample.end for sample in samples])
    p50, p99 = np.percentile([1e3 * (sample.end - sample.start) for sample in samples], [50, 99]).tolist()
    names = dict.fromkeys(name for sample in samples for name in sample.stages)
    window, span = ("minute", 60) if seconds >= 120 else ("third", (ends[-1] - ends[0]) / 3)
    watts = [reading.watts for reading in readings if reading.watts is not None]
    return Run(
        clients=clients,
        requests=len(samples),
        qps=_rate(ends) or 0.0,
        p50_ms=p50,
        p99_ms=p99,
        stages_ms={name: 1e3 * float(np.median([sample.stages.get(name, 0) for sample in samples])) for name in names},
        window=window,
        first_qps=_rate(ends[ends <= ends[0] + span]),
        last_qps=_rate(ends[ends >= ends[-1] - span]),
        watts=float(np.mean(watts)) if watts else None,
        celsius=max((reading.celsius for reading in readings if reading.celsius is not None), default=None),
    )


def _rate(ends: np.ndarray) -> float | None:
    """From one answer to another, so that filling the pipeline does not count against a short run."""
    return float((len(ends) - 1) / (ends[-1] - ends[0])) if ends[-1] > ends[0] else None
