"""The figures at /metrics, and the log's line for each request. Neither holds anything that a caller wrote."""

import logging
from collections.abc import Callable

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily

from torch_modcache.serving.exchange import Exchange

logger = logging.getLogger("torch_modcache.server")
CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ROWS = (1, 2, 4, 8, 16, 32, 64)


class _CountedElsewhere(prometheus.registry.Collector):
    def __init__(self, name: str, about: str, read: Callable[[], float]) -> None:
        self._name, self._about, self._read = name, about, read

    def collect(self) -> list[CounterMetricFamily]:
        return [CounterMetricFamily(self._name, self._about, self._read())]


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._requests = self._counter("requests", "Requests that have ended.", "route", "status")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts and of embedded texts.")
        self._new_tokens = self._counter("generated_tokens", "Tokens that have been generated.")
        self._seconds = self._histogram("request_seconds", "The time of a whole request.", _SECONDS, "route")
        self._first_token = self._histogram("first_token_seconds", "The time until the first new token.", _SECONDS)
        self._batch_rows = self._histogram("batch_rows", "The rows in one call of the model.", _ROWS, "kind")

    def add_gauge(self, name: str, about: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"modcache_{name}", about, registry=self._registry).set_function(read)

    def add_counter(self, name: str, about: str, read: Callable[[], float]) -> None:
        self._registry.register(_CountedElsewhere(f"modcache_{name}", about, read))

    def note_batch(self, kind: type, rows: int) -> None:
        self._batch_rows.labels(kind.__name__.lower()).observe(rows)

    def note_request(self, exchange: Exchange, status: int) -> None:
        resource, seconds = exchange.request.match_info.route.resource, exchange.seconds
        route = resource.canonical if resource else "unknown"  # the path itself is the caller's text
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        self._prompt_tokens.inc(exchange.prompt_tokens)
        if exchange.seconds_to_first_token:
            self._new_tokens.inc(exchange.new_tokens)
            self._first_token.observe(exchange.seconds_to_first_token)
        line = "route=%s status=%d ms=%.1f prompt_tokens=%d new_tokens=%d"
        logger.info(line, route, status, seconds * 1e3, exchange.prompt_tokens, exchange.new_tokens)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def _counter(self, name: str, about: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"modcache_{name}", about, labels, registry=self._registry)

    def _histogram(self, name: str, about: str, buckets: tuple[float, ...], *labels: str) -> prometheus.Histogram:
        return prometheus.Histogram(f"modcache_{name}", about, labels, registry=self._registry, buckets=buckets)
