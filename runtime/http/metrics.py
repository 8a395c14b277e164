"""What `GET /metrics` reports. A server has one `Metrics`, which front ends in other processes call by proxy."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from runtime.core.protocol import Stats
from runtime.frontend.lifecycle import Tracker
from runtime.frontend.results import Usage
from runtime.http.admission import Admission
from runtime.package.manifest import VISION_PROGRAMS, Manifest

# From a large GPU's milliseconds to a CPU's minutes.
_SECONDS = (0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 5, 10, 20, 30, 60, 120, 300)
_REASONS = ("wait", "queue_requests", "queue_bytes", "deadline", "fetches", "memory", "draining", "api_key")


@dataclass
class Record:
    """A request that has ended. Times are in seconds."""

    route: str
    status: int
    seconds: float
    usages: Sequence[Usage]
    http: float
    """Its event loop's CPU time since that one's last record."""
    prepare: float = 0.0
    queue: float = 0.0
    wait: float | None = None
    first_token: float | None = None
    refused: str | None = None
    owner: int | None = None
    """Its front end's process, if it was accepted."""


class Metrics(Collector):
    """Thread-safe. It has a registry of its own, so that a process can hold several servers."""

    def __init__(self, manifest: Manifest, core: Tracker, admission: Admission, frontends: int, workers: int) -> None:
        """`frontends` is how many have their own process, and `workers` how many threads each prepares with."""
        self._core, self._admission, self._frontends, self._workers = core, admission, frontends, workers
        self._text_stages = ("prefill", "decode") if manifest.generates else ("text",)
        self._in_progress: collections.Counter[int] = collections.Counter()
        self._seconds = {"prepare": 0.0, "queue": 0.0, "http": 0.0}
        self._refusals = dict.fromkeys(_REASONS, 0)
        self._lock = threading.RLock()
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("stillframe_requests", "Requests finished.", ["route", "status"], registry=registry)
        self._tokens = Counter("stillframe_tokens", "Tokens read and written.", ["kind"], registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"stillframe_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)

        self._request = histogram("request", "Time to answer.", "route")
        self._wait = histogram("wait", "Time to start on the device.")
        self._first_token = histogram("first_token", "Time to the first token, or to a decision.")
        self._resident = Gauge("process_resident_memory_bytes", "Host memory.", registry=registry)
        registry.register(self)

    def layout(self) -> tuple[int, int]:
        """How many front ends there are, and the workers of each."""
        return max(self._frontends, 1), self._workers

    def accept(self, owner: int) -> None:
        with self._lock:
            self._in_progress[owner] += 1

    def refuse(self, reason: str) -> None:
        with self._lock:
            self._refusals[reason] += 1

    def record(self, record: Record) -> None:
        with self._lock:
            if record.owner and self._in_progress[record.owner]:
                self._in_progress[record.owner] -= 1
            self._requests.labels(record.route, record.status).inc()
            if record.refused:
                self.refuse(record.refused)
            if record.status == 200:  # Refused and abandoned requests would flatter the times.
                self._request.labels(record.route).observe(record.seconds)
            if record.wait is not None:
                self._wait.observe(record.wait)
            if record.first_token is not None:
                self._first_token.observe(record.first_token)
            for stage in self._seconds:
                self._seconds[stage] += getattr(record, stage)
            for usage in record.usages:
                self._tokens.labels("prompt").inc(usage.prompt_tokens)
                self._tokens.labels("cached").inc(usage.cached_tokens)
                self._tokens.labels("completion").inc(usage.completion_tokens)

    def release(self, owner: int) -> None:
        """Forgets the requests of a front end that has died."""
        with self._lock:
            del self._in_progress[owner]

    def render(self) -> bytes:
        """In Prometheus's text format."""
        self._resident.set(self._resident_bytes())  # Outside the lock, which every front end's event loop waits for.
        with self._lock:
            return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._core.stats
        for name, meaning, value in (
            ("requests_in_progress", "Requests accepted and not yet answered.", self._in_progress.total()),
            ("queue_requests", "Requests accepted and not yet started.", len(self._admission.queued)),
            ("queue_bytes", "Their bodies and decoded pixels.", self._admission.bytes),
            ("batch_size", "Sequences that are running.", stats.running),
            ("frontends", "Front ends with a process of their own.", self._frontends),
            ("workers", "Threads that prepare requests.", self._workers * max(self._frontends, 1)),
        ):
            yield GaugeMetricFamily(f"stillframe_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Steps given to the device.", stats.steps),
            ("step_sequences", "The sum of their sequences.", stats.step_sequences),
            ("preemptions", "Sequences preempted for want of KV cache pages.", stats.preemptions),
        ):
            yield CounterMetricFamily(f"stillframe_{name}", meaning, value)
        cache = GaugeMetricFamily("stillframe_cache_pages", "Pages of the KV cache.", labels=["state"])
        tokens = CounterMetricFamily("stillframe_step_tokens", "Tokens in the steps.", labels=["kind"])
        refusals = CounterMetricFamily("stillframe_refusals", "Requests turned away.", labels=["reason"])
        stages = CounterMetricFamily("stillframe_stage_seconds", "Time spent in each stage.", labels=["stage"])
        ranks = GaugeMetricFamily("stillframe_rank_memory_bytes", "Device memory, once loaded.", labels=["rank"])
        for family, values in (
            (ranks, {str(rank): size for rank, size in enumerate(stats.rank_bytes)}),
            (cache, {"used": stats.pages_used, "total": stats.pages_total}),
            (tokens, {"real": stats.step_tokens, "padding": stats.step_padding}),
            (refusals, self._refusals),
            (stages, self._seconds | self._device_stages(stats) | {"engine": stats.cpu_seconds}),
        ):
            for label, figure in values.items():
                family.add_metric([label], figure)
            yield family

    def _device_stages(self, stats: Stats) -> dict[str, float]:
        stages = dict.fromkeys(("vision", *self._text_stages), 0.0)
        for kind, seconds in stats.device_seconds.items():
            stages["vision" if kind in VISION_PROGRAMS else kind if kind in stages else "text"] += seconds
        return {f"device_{stage}": seconds for stage, seconds in stages.items()}

    def _resident_bytes(self) -> int:
        """Of all the server's processes."""
        total, own = 0, psutil.Process()
        for process in [own, *(own.children(recursive=True) if self._frontends or self._core.stats.rank_bytes else ())]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total
