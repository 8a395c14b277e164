"""What `GET /metrics` reports for several replicas."""

from collections.abc import Iterable, Mapping, Sequence

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector, CollectorRegistry
from starlette.responses import Response


def merged(reports: Sequence[tuple[str, bytes]], failures: Mapping[str, int]) -> Response:
    """Each replica's figures under its own label. A sum would fall when one is replaced, and break every rate."""
    families: dict[str, Metric] = {}
    for replica, text in reports:
        for family in text_string_to_metric_families(text.decode()):
            whole = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [s._replace(labels={**s.labels, "replica": replica}) for s in family.samples]
    answering = GaugeMetricFamily("stillframe_replicas", "Replicas that reported.", len(reports))
    failed = CounterMetricFamily("stillframe_gateway_failures", "Requests that no replica finished.", labels=["reason"])
    for reason, count in failures.items():
        failed.add_metric([reason], count)
    registry = CollectorRegistry()
    registry.register(_Collected([answering, failed, *families.values()]))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
