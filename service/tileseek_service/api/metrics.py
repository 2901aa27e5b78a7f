"""The service's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_count = Counter(
            "tileseek_requests", "Responses.", ["route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "tileseek_request_seconds",
            "Request latency.",
            ["route"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "tileseek_batch_size",
            "Searches in a batch.",
            ["kind"],
            buckets=(1, 2, 4, 8, 16, 32),
            registry=registry,
        )
        self.queue_length = Gauge(
            "tileseek_queue_waiting", "Requests in a queue.", ["queue"], registry=registry
        )
        self.tile_count = Gauge("tileseek_tiles", "Tiles in the index.", registry=registry)
        self.source_count = Gauge("tileseek_sources", "Sources in the index.", registry=registry)
