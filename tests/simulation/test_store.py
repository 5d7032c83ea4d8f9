"""Fleets with a KV store."""

from collections import Counter
from dataclasses import replace

import pytest

from common.kvcache.spec import CacheSpec
from router.core.keys import KeySpace
from tests.simulation import mutations
from tests.simulation.cluster import Cluster, run_schedule
from tests.simulation.model import FULL, STATE, Violation
from tests.simulation.scenario import Fault, RequestSpec, Scenario, WorkerSpec
from tests.simulation.store import STORE_FAULTS, StoreSpec

SEEDS = range(100)
PROMPT = list(range(1, 42))


def run(seed):
    return run_schedule(seed, hybrid=seed % 7 >= 4, store=True)


def test_every_schedule_keeps_the_promises_whatever_the_store_does():
    total = Counter()
    for seed in SEEDS:
        try:
            total.update(run(seed))
        except Exception as error:
            flags = f"--first {seed} --schedules 1 --trace --store" + " --hybrid" * (seed % 7 >= 4)
            error.add_note(f"replay: python -m tests.simulation {flags}")
            raise
    expected = [
        *(f"faults: {kind}" for kind in STORE_FAULTS),
        *(f"store_{what}_tokens" for what in ("loaded", "missed", "saved", "dropped")),
        *(f"store_loaded_tokens with a {group}" for group in ("window", "state")),
        "store_failures",
        "updates",
    ]
    assert [case for case in expected if not total[case]] == []


def test_a_prefill_worker_whose_streams_have_not_begun_cuts_no_prompt_short():
    assert run_schedule(458, store=True)["requests: length"]


@pytest.mark.parametrize(
    ("mutate", "harm"),
    [
        (mutations.no_check_of_loads, "got a wrong token"),
        (mutations.no_pin_for_uploads, "changed while it was uploaded"),
    ],
)
def test_taking_out_a_safeguard_turns_it_red(monkeypatch, mutate, harm):
    mutate(monkeypatch)
    with pytest.raises(Violation, match=harm):
        list(map(run, SEEDS))


def come_back(job_seconds, *faults):
    """A worker measures both rates, and then gets a prompt that only the store still has.

    Returns how many of its tokens were cached, how long it took, and what the router knew before.
    """
    worker = WorkerSpec("decode", pages=12, cache=True, host_pages=16, step_seconds=0.1)
    first, second, third = (
        RequestSpec([token + 100 * number for token in PROMPT], 1) for number in range(3)
    )
    earlier = [replace(r, at=1 + 4 * at) for at, r in enumerate([first, second, third, first])]
    store = StoreSpec(1000, job_seconds, batch_pages=4, always=False)
    scenario = Scenario([worker], earlier, list(faults), routing={"prefill_wait": 0}, store=store)
    cluster = Cluster(scenario)
    cluster.timeline.run_for(17)
    (seen,) = cluster.routers[0].core.fleet.workers.values()
    client = cluster.request(replace(second, at=0))
    keys = client.sequence.keys.reusable(KeySpace.of(seen.info), [])
    known = cluster.routers[0].core.fleet.store.tokens(seen, keys)
    cluster.timeline.run_until(lambda: client.outcome, 60, every=0.01)
    seconds = cluster.timeline.now - 17
    cluster.finish(calm=True)
    return client.sequence.cached_tokens, seconds, known


def test_a_prefix_is_loaded_from_a_fast_store_and_computed_beside_a_slow_one():
    cached, loading, known = come_back(0.002)
    assert (cached, known) == (40, 40)
    cached, computing, known = come_back(0.45)
    assert (cached, known) == (0, 0)
    assert loading < computing / 2


def test_a_store_that_has_just_frozen_delays_a_request_by_under_a_second():
    _, computing, _ = come_back(0.45)
    cached, seconds, _ = come_back(0.002, Fault("freeze_store", 16.99, 30, False))
    assert cached == 0
    assert seconds < computing + 1


def test_a_prompt_that_is_cancelled_before_its_first_token_leaves_no_page_in_the_store():
    """No logits have shown that its pages are numbers."""
    worker = WorkerSpec("decode", pages=24, cache=True, host_pages=32, step_seconds=0.1)
    cancelled = RequestSpec(PROMPT, 1, at=1, cancel_after_seconds=0.35)
    store, workers = StoreSpec(1000, 0.002, 4, False), [replace(worker, chunk_tokens=4)]
    cluster = Cluster(Scenario(workers, [cancelled], [], routing={"prefill_wait": 0}, store=store))
    cluster.timeline.run_for(3)
    (worker,) = cluster.workers.values()
    assert worker.memory.cache.host.slots
    assert not cluster.store.pages


@pytest.mark.parametrize("layers", [[FULL] * 3, [FULL, replace(FULL, window=9), STATE]])
def test_logits_that_are_not_numbers_take_only_their_requests_pages_from_the_store(layers):
    worker = WorkerSpec("decode", 48, cache=True, host_pages=200, model=CacheSpec.of(layers))
    requests = [RequestSpec(PROMPT[::-1], 1, at=1), RequestSpec(PROMPT, 1, at=2)]
    requests.append(RequestSpec(PROMPT, 1, at=4, cancel_after_seconds=1))
    store, faults = StoreSpec(1000, 0.002, 4, False), [Fault("nan", 3, 1, False)]
    cluster = Cluster(
        Scenario([worker], requests, faults, routing={"prefill_wait": 0}, store=store)
    )
    cluster.timeline.run_for(1.9)
    others = set(cluster.store.pages)
    cluster.timeline.run_for(1)
    assert set() < others < set(cluster.store.pages)

    (sick,) = cluster.workers.values()
    cluster.timeline.run_until(lambda: sick.lifecycle.fault, 5, every=0.01)
    cluster.timeline.run_for(0.5)

    assert set(cluster.store.pages) == others
