"""One process's Prometheus metrics, rendered without holding its event loop."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        # Each metric has a registry of its own, so that `text` can yield to the event loop between metrics.
        self._registries: list[CollectorRegistry] = []

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, registry=self._new_registry())

    def histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, meaning, buckets=buckets, registry=self._new_registry())

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Read at each scrape, so it costs nothing in between and cannot drift."""
        self.include(lambda: [GaugeMetricFamily(name, meaning, read())])

    def gauges(self, name: str, meaning: str, label: str, read: Callable[[], Mapping[str, float]]) -> None:
        def family() -> list[Metric]:
            gauges = GaugeMetricFamily(name, meaning, labels=[label])
            for key, value in read().items():
                gauges.add_metric([key], value)
            return [gauges]

        self.include(family)

    def include(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._new_registry().register(_Reading(read))

    async def text(self) -> bytes:
        parts = []
        for registry in self._registries:
            parts.append(generate_latest(registry))
            await asyncio.sleep(0)
        return b"".join(parts)

    def _new_registry(self) -> CollectorRegistry:
        self._registries.append(CollectorRegistry())
        return self._registries[-1]


class _Reading:
    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return self._read()
