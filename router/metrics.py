"""The router's Prometheus metrics. No label holds anything that a client chose."""

import os
from pathlib import Path
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, values
from prometheus_client.multiprocess import MultiProcessCollector

from router.core.actions import IncidentKind, ReplanCause, Route

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, shared_folder: Path | None) -> None:
        """Processes that are given one `shared_folder` each report the sum over all of them."""
        self._own = self._exposed = CollectorRegistry()
        if shared_folder:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(shared_folder)
            values.ValueClass = values.MultiProcessValue()
            self._exposed = CollectorRegistry()
            MultiProcessCollector(self._exposed)

        self.requests = self._counter("requests", "Requests ended, by HTTP status.", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in accepted prompts.")
        self.cached_tokens = self._counter("cached_tokens", "Those that came from a cache.")
        self.output_tokens = self._counter("output_tokens", "Tokens generated for clients.")
        self.attempts = self._counter(
            "attempts", "Plans made. With decode_only or local_tail, decode prefills.", "route"
        )
        self.failovers = self._counter("failovers", "Sequences moved to a new plan.", "cause")
        self.tails_refused = self._counter(
            "tails_refused", "Sequences sent to prefill after all, as decode had lost their prefix."
        )
        self.index_repairs = self._counter("cache_index_repairs", "Requests for a cache's keys.")
        self.incidents = self._counter("incidents", "Faults noticed in the fleet.", "kind")
        for counter, labels in (
            (self.attempts, Route),
            (self.failovers, ReplanCause),
            (self.incidents, IncidentKind),
        ):
            for label in get_args(labels):
                if label != "uncached":
                    counter.labels(label)  # A series that starts at 0 shows its first increase.

        self.open = self._gauge("requests_open", "Requests being served.")
        self.queued = self._gauge("requests_queued", "Requests that wait in the router.")
        self.workers = Gauge(
            "baton_router_workers_ready",
            "Workers that take new requests.",
            ["role"],
            registry=self._own,
            multiprocess_mode="min",
        )
        self.index_pages = Gauge(
            "baton_router_cache_index_pages",
            "Cached pages that the router knows of, once for each worker that holds them.",
            registry=self._own,
            multiprocess_mode="max",
        )
        self.first_token = self._histogram("first_token", "From a request to its first token.")
        self.token_gap = self._histogram("token_gap", "Each request's mean time between tokens.")
        self.duration = self._histogram("request", "From a request to its last token.")

    def render(self) -> bytes:
        return generate_latest(self._exposed)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"baton_router_{name}", meaning, labels, registry=self._own)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"baton_router_{name}", meaning, registry=self._own, multiprocess_mode="sum")

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"baton_router_{name}_seconds", meaning, buckets=_SECONDS, registry=self._own
        )
