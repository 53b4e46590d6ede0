"""What /metrics tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from halfbyte._serve.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_GAUGES = {
    "running": "Sequences in the batch",
    "waiting": "Sequences in the queue",
    "cached_tokens": "Tokens in the cache",
    "cache_bytes": "Memory that the cache holds",
    "cache_budget_bytes": "Memory that the cache may hold",
}
_TOTALS = {
    "steps": "Runs of the model",
    "prompt_tokens": "Prompt tokens computed",
    "reused_tokens": "Prompt tokens found in the cache",
    "generated_tokens": "New tokens",
    "drafted_tokens": "Tokens drafted for speculative decoding",
    "accepted_drafts": "Drafted tokens that were kept",
    "preemptions": "Sequences put back in the queue for lack of cache",
    "evictions": "Prefixes dropped from the cache",
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        about = "Requests for completions, by how they ended; 499 if the client left"
        self.requests = Counter("halfbyte_requests", about, ["status"], registry=registry)
        about = "From a request's arrival to its first token"
        self.first_token = Histogram("halfbyte_time_to_first_token_seconds", about, buckets=_SECONDS, registry=registry)
        about = "From a request's arrival to its last token"
        self.duration = Histogram("halfbyte_request_duration_seconds", about, buckets=_SECONDS, registry=registry)

    def collect(self) -> Iterator[Metric]:
        counters = self._engine.scheduler.counters()
        yield GaugeMetricFamily("halfbyte_free_places", "Sequences until the queue is full", self._engine.free_places)
        yield from (GaugeMetricFamily(f"halfbyte_{name}", about, counters[name]) for name, about in _GAUGES.items())
        yield from (CounterMetricFamily(f"halfbyte_{name}", about, counters[name]) for name, about in _TOTALS.items())
