"""Simulated fleets, against measurements and against arithmetic."""

from dataclasses import replace
from itertools import islice

import msgspec
import pytest

from baton.tools.costs.shape import Window
from baton.tools.plan import store
from baton.tools.plan.deployment import GRAPH_ATTENTION, FleetLayout
from baton.tools.plan.fleet import PlannedFleet
from baton.tools.plan.predict import predict
from baton.tools.plan.scenario import read_scenario
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.traffic import Traffic
from baton.tools.plan.trial import PlanTargets, Trial, TrialFigures
from baton.tools.traces import TraceRequest
from baton.tools.workloads import NAMED
from baton.worker.ranks.store import BATCH_BYTES

COLOCATED, SPLIT = FleetLayout(0, 1, 8192), FleetLayout(1, 1, 8192)
NO_INTAKE = {"request_ms": 0, "tokenize_us": 0}
HELD_OUT = {"batch": 11_782, "chat": 4_281}
"""Output tokens a second, measured on the worker that the shipped costs were fitted on."""


@pytest.fixture
def deployment(model):
    settings = PlanSettings(str(model), 1, workload="chat", concurrency=1, policy="cache-aware")
    return read_scenario(settings).deployment


def with_flags(deployment, **flags):
    return replace(deployment, settings=replace(deployment.settings, **flags))


def steady(prompt, output, blocks=(), max_tokens=None):
    return Traffic(
        [TraceRequest(at, prompt, output, blocks) for at in range(500)], 9999, max_tokens
    )


def closed_loop(deployment, layout, traffic, requests, concurrency):
    return predict(deployment, layout, traffic.window(requests), concurrency)


def one_by_one(deployment, layout, requests):
    cluster, streams = PlannedFleet(deployment, layout, lambda _: cluster.timeline.stop()), []
    for request in requests:
        streams.append(cluster.submit(request))
        cluster.timeline.run()
    return streams, cluster.totals()


@pytest.mark.parametrize("name", HELD_OUT)
def test_throughput_is_within_15_percent_of_figures_that_were_not_fitted(deployment, name):
    workload = next(each for each in NAMED if each.name == name)
    traffic = steady(workload.input_tokens, workload.output_tokens)
    rates = closed_loop(deployment, COLOCATED, traffic, workload.requests, workload.concurrency)
    assert rates["output_tokens_per_s"] == pytest.approx(HELD_OUT[name], rel=0.15)


def test_pages_behind_a_window_are_not_moved(deployment):
    shape = msgspec.structs.replace(deployment.shape, window=Window(128, 0.5))
    windowed = replace(deployment, shape=shape)
    _, totals = one_by_one(windowed, SPLIT, steady(8192, 2).window(1))
    assert 0.5 < totals["kv_bytes_received"] / (8192 * shape.kv_token_bytes) < 0.52


def test_a_slow_link_delays_the_second_token_and_not_the_first(deployment):
    size = 2048 * deployment.shape.kv_token_bytes
    slow = with_flags(deployment, link_gb_per_s=size / 10e9, **NO_INTAKE)
    (stream,), totals = one_by_one(slow, SPLIT, steady(2048, 2).window(1))
    prefill = deployment.worker().step.seconds(0, 0, 2048, GRAPH_ATTENTION * 2048**2 / 2)
    assert stream.first_at - stream.sent_at == pytest.approx(prefill, rel=0.02)
    assert stream.last_at - stream.sent_at == pytest.approx(10, rel=0.01)
    assert totals["kv_bytes_received"] == size


@pytest.mark.parametrize(("tokens", "parts"), [(1000, 1), (2048, 4), (8000, 8)])
def test_the_router_takes_time_for_a_request_and_for_its_tokens(deployment, tokens, parts):
    def ttft(**flags):
        requests = steady(tokens, 1).window(1)
        (stream,), _ = one_by_one(with_flags(deployment, **flags), COLOCATED, requests)
        return stream.first_at - stream.sent_at

    added = ttft(request_ms=7, tokenize_us=10) - ttft(**NO_INTAKE)
    assert added == pytest.approx(0.007 + 10e-6 * tokens / parts)


def test_ids_of_16_tokens_share_only_so_much(deployment):
    trace = [TraceRequest(at, 160, 3, (*range(9), 9 + at), block_tokens=16) for at in (0, 1)]
    _, totals = one_by_one(deployment, SPLIT, Traffic(trace, 9999, None).window(2))
    size = deployment.settings.page_size
    assert totals["prefill_tokens"] == 160 + 160 - 144 // size * size


@pytest.mark.parametrize(("cache", "computed"), [(True, 2000 + 976), (False, 4000)])
def test_equal_blocks_of_a_trace_are_found_in_the_cache(deployment, cache, computed):
    trace = [TraceRequest(0, 2000, 3, (0, 1, 2, 3)), TraceRequest(1, 2000, 3, (0, 1, 4, 5))]
    requests = Traffic(trace, 9999, None).window(2)
    _, totals = one_by_one(with_flags(deployment, prefix_cache=cache), SPLIT, requests)
    assert totals["prefill_tokens"] == computed


@pytest.mark.parametrize("layout", [COLOCATED, SPLIT])
@pytest.mark.parametrize(("output", "asked"), [(1, 4096), (7, 4096), (7, 5)])
def test_an_answer_ends_where_the_trace_says(deployment, layout, output, asked):
    (stream,), _ = one_by_one(deployment, layout, steady(100, output, (), asked).window(1))
    assert (stream.request.max_tokens, stream.tokens) == (asked, min(output, asked))


def test_any_window_of_arrivals_has_the_rate_and_repeats_share_no_prefix():
    trace = [TraceRequest(at, 600, 1, (7, at)) for at in (0, 1, 2, 3, 50, 99)]
    arrivals = list(islice(Traffic(trace, 9999, None).at_rate(2, 5), 12))
    spans = [arrivals[start + 5][0] - arrivals[start][0] for start in range(7)]
    assert spans == pytest.approx([2.5] * 7)
    firsts = [request.blocks[0] for _, request in arrivals]
    assert len(set(firsts[:6])) == len(set(firsts[6:])) == 1 < len(set(firsts))


def test_an_overload_fails_although_the_window_meets_the_targets(deployment):
    traffic, lax = steady(512, 1), PlanTargets(ttft=60, itl=1)
    capacity = closed_loop(deployment, COLOCATED, traffic, 200, 64)["requests_per_s"]
    assert Trial(deployment, COLOCATED, traffic, lax, 200, 1.3 * capacity).run() == "backlog"
    assert isinstance(
        Trial(deployment, COLOCATED, traffic, lax, 200, 0.8 * capacity).run(), TrialFigures
    )


def test_a_burst_of_long_prompts_at_the_end_of_the_window_is_no_backlog(deployment):
    times = [49 if 35 <= n < 50 else n for n in range(500)]  # They repeat after the window's 200.
    trace = [TraceRequest(at, 4000 if 235 <= n < 250 else 64, 1) for n, at in enumerate(times)]
    traffic, lax = Traffic(trace, 9999, None), PlanTargets(ttft=60, itl=1)
    assert isinstance(Trial(deployment, COLOCATED, traffic, lax, 200, 10).run(), TrialFigures)


@pytest.mark.parametrize(
    ("targets", "layout", "miss"),
    [
        (PlanTargets(1, 0.03), COLOCATED, None),
        (PlanTargets(0.04, 0.03), COLOCATED, "first token"),
        (PlanTargets(1, 0.006), COLOCATED, "gap"),
        (PlanTargets(1, 0.03, itl_percentile=100), COLOCATED, "gap"),
        (PlanTargets(1, 0.03, itl_percentile=100), FleetLayout(0, 1, 512), None),
        (PlanTargets(1, 0.03, itl_percentile=100), SPLIT, None),
    ],
)
def test_each_target_is_judged(deployment, targets, layout, miss):
    """Each answer is still running when the next prompt, of about 50 ms, arrives."""
    verdict = Trial(deployment, layout, steady(2048, 16), targets, 40, 10).run()
    assert (None if isinstance(verdict, TrialFigures) else verdict) == miss


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ({}, False),
        ({"host_cache_gb": 8}, True),
        ({"host_cache_gb": 1, "kv_store_gb": 8}, True),
        ({"host_cache_gb": 1, "kv_store_gb": 1}, False),
        ({"host_cache_gb": 1, "kv_store_gb": 8, "store_gb_per_s": 0.1}, False),
    ],
)
def test_a_prefix_that_left_the_pool_comes_back_if_it_is_kept_and_fast(deployment, flags, found):
    """Each prompt has 0.6 GB of pages, and the pool holds one of them."""
    trace = [TraceRequest(n, 4096, 400, tuple(range(8 * n, 8 * n + 8))) for n in range(5)]
    requests = Traffic(trace, 9999, None).window(5)
    tight = with_flags(deployment, kv_tokens=5120, **flags)
    streams, totals = one_by_one(tight, COLOCATED, [*requests, requests[0]])
    assert (totals["prefill_tokens"] < 5.5 * 4096) == found
    first, again = (each.first_at - each.sent_at for each in (streams[0], streams[-1]))
    copies = 2 * 0.6 / store.PCIE_GB_PER_S  # The last answer's pages go out before these come in.
    assert (copies < again < 0.99 * first) == found


def test_the_simulated_store_has_the_workers_batches():
    assert store.BATCH_BYTES == BATCH_BYTES


def test_a_trial_says_how_much_an_unlimited_cache_would_find(deployment):
    trace = [TraceRequest(at, 1024, 2, (0, 1 + at)) for at in range(500)]
    traffic, lax = Traffic(trace, 9999, None), PlanTargets(60, 1)
    figures = Trial(
        with_flags(deployment, prefix_cache=False), COLOCATED, traffic, lax, 80, 5
    ).run()
    assert figures.cached_share == 0
    assert figures.cacheable_share == pytest.approx(0.5, rel=0.02)
