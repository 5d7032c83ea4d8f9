"""A worker's Prometheus metrics. They are read when asked for, beside the engine loop."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from common.scheduler.scheduler import Scheduler
from common.wire.info import Role
from common.wire.messages import State
from common.worker.engine import Engine, Loop
from common.worker.stages import StageTimer

GAUGES = {
    "kv_tokens_total": "The KV pool's size",
    "kv_tokens_used": "KV tokens in pages that are held, leased or quarantined",
    "kv_tokens_cached": "KV tokens in free pages that the prefix cache keeps",
    "host_tokens_total": "The host cache's size",
    "host_tokens_cached": "KV tokens in the host cache",
    "requests_active": "Requests held, waiting ones included",
    "requests_waiting": "Requests that wait for pages",
    "queued_prompt_tokens": "Prompt tokens that it holds and has yet to compute",
}
COUNTERS = {
    "prefill_tokens": "Prompt tokens computed here",
    "cache_hit_tokens": "Tokens found in the cache, and so neither computed here nor pulled",
    "host_hit_tokens": "Those of them that came from host memory",
    "generated_tokens": "Tokens sampled here",
    "draft_tokens": "Draft tokens proposed by --speculative",
    "accepted_draft_tokens": "Draft tokens that were accepted",
    "kv_bytes_received": "Bytes of KV cache pulled from prefill workers",
    "transfer_seconds": "Time in which any KV pages were being read",
    "handoffs": "Hand-offs completed",
    "handoff_tail_seconds": "Time from the end of each prefill to its request being ready here",
    "retractions": "Running requests that gave up their pages, since the pool had run out",
    "preemptions": "Requests that gave their place to a shorter one",
    "evictions": "Unclaimed prompts that gave up their pages",
    "steps": "Forward passes",
    "step_seconds": "Time in forward passes",
}


@dataclass(frozen=True)
class WorkerMetrics:
    engine: Engine
    loop: Loop
    timer: StageTimer

    def collect(self) -> Iterator[Metric]:
        scheduler = self.engine.scheduler
        for name, value in scheduler.stats().items():
            kind = GaugeMetricFamily if name in GAUGES else CounterMetricFamily
            yield kind(f"baton_worker_{name}", (GAUGES | COUNTERS)[name], value)
        role, state = scheduler.role.name, self.engine.lifecycle.state
        yield _gauge("role", "1 for its role", "role", {r: r == role for r in get_args(Role)})
        yield _gauge("state", "1 for its state", "state", {s: s == state for s in get_args(State)})
        yield _gauge("kv_pages", "The KV pool's pages", "state", pages_by_state(scheduler))
        yield GaugeMetricFamily("baton_worker_load", "Its capacity in use, to 1", self.loop.load)

        name, meaning = "baton_worker_stage_seconds", "Requests' time in each stage"
        stages = HistogramMetricFamily(name, meaning, labels=["stage"])
        for stage, tally in self.timer.stages.items():
            stages.add_metric([stage.value], tally.buckets(), tally.sum)
        yield stages
        name, itl = "baton_worker_token_gap_seconds", self.timer.itl
        yield HistogramMetricFamily(name, "Inter-token latency (ITL)", itl.buckets(), itl.sum)


def pages_by_state(scheduler: Scheduler) -> dict[str, int]:
    """The pool may change while this runs, so each count is capped to keep the sum at its size."""
    pool, handoff = scheduler.pool, scheduler.role.handoff_pages()
    free = pool.free
    cached = min(free, len(pool.cache.idle) if pool.cache else 0)
    pages, used = {"blank": free - cached, "cached": cached}, pool.total - free
    for state in "quarantined", "receiving", "leased":
        pages[state] = min(used, handoff.get(state, 0))
        used -= pages[state]
    return pages | {"held": used}


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"baton_worker_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
