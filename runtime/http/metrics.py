"""What `GET /metrics` reports."""

from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.responses import Response

from runtime.answers.results import Usage

# From a large GPU's milliseconds to a CPU's minutes.
_SECONDS = (0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """One application's figures, in a registry of their own so that a process can hold several applications."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.in_progress = Gauge("stillframe_requests_in_progress", "Requests not yet answered.", registry=registry)
        self._requests = Counter("stillframe_requests", "Requests finished.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "stillframe_request_seconds", "Time to answer.", ["route"], registry=registry, buckets=_SECONDS
        )
        self._tokens = Counter("stillframe_tokens", "Tokens read and written.", ["kind"], registry=registry)

    def count(self, route: str, status: int, seconds: float, usages: Sequence[Usage]) -> None:
        """Counts a request and the tokens that it cost, however it ended."""
        self._requests.labels(route, status).inc()
        if status == 200:  # Refused and abandoned requests would flatter the times.
            self._seconds.labels(route).observe(seconds)
        for usage in usages:
            self._tokens.labels("prompt").inc(usage.prompt_tokens)
            self._tokens.labels("cached").inc(usage.cached_tokens)
            self._tokens.labels("completion").inc(usage.completion_tokens)

    def response(self) -> Response:
        """The figures in Prometheus's text format."""
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
