"""What `GET /metrics` reports."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import psutil
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from runtime.answers.results import Usage
from runtime.generation.generator import Generator
from runtime.http.admission import Admission
from runtime.loop import Loop
from runtime.package.manifest import VISION_PROGRAMS

# From a large GPU's milliseconds to a CPU's minutes.
_SECONDS = (0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 5, 10, 20, 30, 60, 120, 300)
_REASONS = ("wait", "queue_requests", "queue_bytes", "deadline", "fetches", "draining", "api_key")


class Metrics(Collector):
    """One application's figures, in a registry of their own so that a process can hold several applications.

    Use it on the event loop alone. The engine's figures are read when they are asked for, and cost it nothing.
    """

    def __init__(self, loop: Loop, admission: Admission, workers: int) -> None:
        self.in_progress = 0
        self.seconds = {"prepare": 0.0, "queue": 0.0}
        self.refusals = dict.fromkeys(_REASONS, 0)
        self._loop, self._admission, self._workers = loop, admission, workers
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("stillframe_requests", "Requests finished.", ["route", "status"], registry=registry)
        self._tokens = Counter("stillframe_tokens", "Tokens read and written.", ["kind"], registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"stillframe_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)

        self._request = histogram("request", "Time to answer.", "route")
        self.wait = histogram("wait", "Time to start on the device.")
        self.first_token = histogram("first_token", "Time to the first token, or to a decision.")
        registry.register(self)

    def count(self, route: str, status: int, seconds: float, usages: Sequence[Usage]) -> None:
        """Counts a request and the tokens that it cost, however it ended."""
        self._requests.labels(route, status).inc()
        if status == 200:  # Refused and abandoned requests would flatter the times.
            self._request.labels(route).observe(seconds)
        for usage in usages:
            self._tokens.labels("prompt").inc(usage.prompt_tokens)
            self._tokens.labels("cached").inc(usage.cached_tokens)
            self._tokens.labels("completion").inc(usage.completion_tokens)

    def response(self) -> Response:
        """The figures in Prometheus's text format."""
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        workload = self._loop.workload
        scheduler = workload.scheduler if isinstance(workload, Generator) else None
        pages, free = (scheduler.pages.count, scheduler.pages.free) if scheduler else (0, 0)
        batch = len(scheduler.running) if scheduler else min(self._admission.forecast.running, 1)
        for name, meaning, value in (
            ("requests_in_progress", "Requests accepted and not yet answered.", self.in_progress),
            ("queue_requests", "Requests accepted and not yet started.", self._admission.requests),
            ("queue_bytes", "Their bodies and decoded pixels.", self._admission.bytes),
            ("batch_size", "Sequences that are running.", batch),
            ("workers", "Threads that prepare requests.", self._workers),
        ):
            yield GaugeMetricFamily(f"stillframe_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Steps given to the device.", workload.steps),
            ("step_sequences", "The sum of their sequences.", workload.rows),
            ("preemptions", "Sequences put back for want of pages.", scheduler.preemptions if scheduler else 0),
        ):
            yield CounterMetricFamily(f"stillframe_{name}", meaning, value)
        cache = GaugeMetricFamily("stillframe_cache_pages", "Pages of the KV cache.", labels=["state"])
        tokens = CounterMetricFamily("stillframe_step_tokens", "Tokens in the steps.", labels=["kind"])
        refusals = CounterMetricFamily("stillframe_refusals", "Requests turned away.", labels=["reason"])
        stages = CounterMetricFamily("stillframe_stage_seconds", "Time spent in each stage.", labels=["stage"])
        for family, values in (
            (cache, {"used": pages - free, "total": pages}),
            (tokens, {"real": workload.tokens, "padding": workload.padding}),
            (refusals, self.refusals),
            (stages, self._stages(generates=scheduler is not None)),
        ):
            for label, figure in values.items():
                family.add_metric([label], figure)
            yield family
        yield GaugeMetricFamily("process_resident_memory_bytes", "Host memory.", psutil.Process().memory_info().rss)

    def _stages(self, generates: bool) -> dict[str, float]:
        names = ("vision", "prefill", "decode") if generates else ("vision", "text")
        device = defaultdict(float, {f"device_{name}": 0.0 for name in names})
        for kind, seconds in self._loop.workload.seconds.copy().items():
            device[f"device_{'vision' if kind in VISION_PROGRAMS else kind if generates else 'text'}"] += seconds
        return self.seconds | device | {"engine": self._loop.cpu_seconds, "http": time.thread_time()}
