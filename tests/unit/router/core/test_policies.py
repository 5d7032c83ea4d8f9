"""Where each policy sends a request. A fleet of 40 is too large to be weighed worker by worker."""

import cProfile
import pstats
from collections import Counter
from typing import get_args

import pytest

from baton.tools.bench.routing import Simulation
from common.wire.messages import Cause, Failed
from router.core.dispatcher import DispatchSettings
from router.core.policy import Routing
from router.core.worker import MIN_WORKER_QUEUE
from tests.unit.router.core.rig import Rig, text

POLICIES = get_args(Routing)
sizes = pytest.mark.parametrize("size", [3, 40])


@sizes
def test_a_conversation_returns_to_the_workers_that_hold_it(size):
    rig = Rig(size, size)
    prompts = [text(4000, seed) for seed in range(6)]
    firsts = [rig.start(rig.submit(prompt)) for prompt in prompts]
    homes = [rig.where(first) for first in firsts]
    for first, prompt, home in zip(firsts, prompts, homes, strict=True):
        rig.cancel(first)
        assert rig.where(rig.start(rig.submit(prompt + text(1000, 9)))) == home


@sizes
def test_a_holder_is_preferred_although_others_are_less_loaded(size):
    rig, prompt = Rig(1, size), text(8000)
    rig.cache("d1", prompt)
    rig.pong("d1", requests_active=5)
    assert rig.where(rig.submit(prompt + text(1000, 1)))[1] == "d1"


@sizes
@pytest.mark.parametrize("load", [{"requests_active": 100}, {"kv_tokens_used": 19_000}])
def test_a_holder_that_is_crowded_or_short_of_memory_is_passed_over(size, load):
    rig, prompt = Rig(1, size, info={"pool": 20_000}), text(8000)
    rig.cache("d1", prompt)
    rig.pong("d1", **load)
    assert rig.where(rig.submit(prompt + text(1000, 1)))[1] != "d1"


def test_memory_counts_what_was_sent_and_what_ended_since_the_last_pong():
    rig = Rig(1, 2, info={"pool": 10_000})
    large = rig.submit(text(8900))
    home = rig.where(large)[1]
    assert home not in {rig.where(rig.submit(text(1000, seed)))[1] for seed in range(1, 6)}
    rig.pong(home, kv_tokens_used=8900)
    rig.cancel(large)
    assert rig.where(rig.submit(text(1000, 7)))[1] == home


def test_a_prefill_queue_is_as_long_as_its_uncached_tokens():
    rig, cached = Rig(2, 1), text(30_000)
    rig.cache("p0", cached)
    assert rig.where(rig.submit([*cached, 1]))[0] == "p0"
    assert rig.where(rig.submit(text(2000, 1)))[0] == "p1"
    assert rig.where(rig.submit(text(2000, 2)))[0] == "p0"


@sizes
def test_a_burst_on_a_new_prefix_computes_it_once_until_the_queue_outweighs_that(size):
    rig, prefix = Rig(size, 3), text(4000)
    homes = [rig.where(rig.submit(prefix + text(200, seed)))[0] for seed in range(1, 61)]
    assert len(set(homes[:10])) == 1
    assert 1 < len(set(homes)) < 8
    assert set(rig.routes) == {"handoff"}


@pytest.mark.parametrize("prefill", [0, 1])
@pytest.mark.parametrize("shared", [0, 64, 2000, 30_000])
def test_twenty_streams_are_shared_out_whatever_their_system_prompt(prefill, shared):
    rig, system = Rig(prefill, 2), text(shared)
    rig.cache("d0", system)
    for seed in range(1, 21):
        rig.start(rig.submit(system + text(20, seed)))
    assert rig.streams in ([10, 10], [9, 11])


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_burst_on_one_workers_prefix_spreads_before_any_other_has_it(prefill):
    rig, system = Rig(prefill, 4), text(2000)
    rig.cache("d0", system)
    for seed in range(1, 61):
        rig.submit(system + text(20, seed))
    assert 10 < min(rig.streams) <= max(rig.streams) < 25


@sizes
@pytest.mark.parametrize("routing", ["cache-aware", "least-load", "round-robin"])
def test_like_requests_are_spread_evenly(size, routing):
    rig = Rig(size, size, routing=routing)
    homes = [rig.where(rig.submit(text(100, seed))) for seed in range(3 * size)]
    assert set(Counter(name for home in homes for name in home).values()) == {3}


@sizes
def test_least_load_counts_other_routers_requests_and_ignores_caches(size):
    rig, prompt = Rig(1, size, routing="least-load"), text(8000)
    rig.cache("d0", prompt)
    for number in range(size):
        rig.pong(f"d{number}", requests_active=1 if number == 2 else 2)
    assert rig.where(rig.submit(prompt)) == ("p0", "d2")


def test_round_robin_ignores_load():
    rig = Rig(2, 3, routing="round-robin")
    rig.pong("d1", requests_active=100)
    homes = [rig.where(rig.submit(text(100, seed))) for seed in range(12)]
    assert homes[:6] == homes[6:] and len(set(homes)) == 6


def test_power_of_two_avoids_the_worst_without_seeking_the_best():
    rig = Rig(1, 4, routing="power-of-two")
    for number in range(4):
        rig.pong(f"d{number}", requests_active=100 * number)
    assert {rig.where(rig.submit(text(20, seed)))[1] for seed in range(30)} == {"d0", "d1", "d2"}


@pytest.mark.parametrize("routing", POLICIES)
def test_a_large_fleet_fills_every_queue_and_then_uses_the_first_room(routing):
    rig = Rig(1, 12, routing=routing)
    *placed, waiting = [rig.submit([seed]) for seed in range(12 * MIN_WORKER_QUEUE + 1)]
    assert rig.streams == [MIN_WORKER_QUEUE] * 12 and len(rig.core.queue) == 1
    home = rig.where(placed[50])
    rig.cancel(placed[50])
    assert rig.where(waiting) == home


@pytest.mark.parametrize("routing", POLICIES)
def test_a_large_fleet_leaves_out_what_cannot_serve(routing):
    rig, prompt = Rig(10, 14, routing=routing), text(2000)
    rig.join("d-small", pool=1000)
    rig.join("d-other", page_size=32)
    rig.cancel(rig.submit(prompt))
    for name in "d0", "d1", "d2", "d-small":
        rig.cache(name, prompt)
    rig.pong("d0", state="draining")
    rig.core.fleet.retire(rig.workers["d1"], True)
    rig.core.disconnected("d2")
    homes = {rig.where(rig.submit(prompt + text(9, seed)))[1] for seed in range(100)}
    assert homes == {f"d{number}" for number in range(3, 14)}


@sizes
@pytest.mark.parametrize("routing", POLICIES)
def test_a_pair_that_cannot_transfer_is_avoided_whatever_it_caches(size, routing):
    rig, prompt = Rig(size, 1, routing=routing), text(4000)
    sequence = rig.submit(prompt)
    broken = rig.where(sequence)[0]
    rig.cache(broken, prompt)
    rig.receive("d0", Failed(sequence.current, Cause.TRANSFER, "no route"))
    homes = {rig.where(rig.submit(prompt))[0] for _ in range(20)}
    assert not homes & {broken, None}


def test_an_idle_fleet_is_left_with_no_load_on_its_books():
    rig, system = Rig(2, 2), text(1000)
    sequences = [rig.start(rig.submit(system + text(50, seed))) for seed in range(4)]
    sequences += [rig.submit(system + text(900 * seed + 1, seed)) for seed in range(4)]
    for sequence in sequences:
        rig.cancel(sequence)
    for worker in rig.workers.values():
        assert (worker.queued, worker.tail_tokens, worker.kv_tokens) == (0, 0, 0)
        assert not worker.prefix_users
    table = rig.core.index._table
    assert sum(bits.bit_count() for p in table.parts for bits in p.values()) == rig.core.index.pages


def test_an_unknown_policy_is_refused():
    with pytest.raises(ValueError, match="cache-aware, least-load"):
        Rig(routing="fastest")


def test_the_work_for_a_request_and_the_index_do_not_grow_with_the_fleet():
    def calls_per_request(size):
        simulation, profile = (
            Simulation(size, DispatchSettings(cache_index_pages=3000), 64),
            cProfile.Profile(),
        )
        profile.runcall(simulation.run, 300)
        assert 2500 < simulation.tally["index pages"] <= 3000
        stats = pstats.Stats(profile).stats
        return sum(row[1] for (file, *_), row in stats.items() if "router/core" in file) / 300

    assert calls_per_request(256) < 1.25 * calls_per_request(48)
