"""A worker of each role is killed, frozen or drained at each stage of its requests."""

import pytest

from tests.support.cluster import wait_until
from tests.support.fleet import CHUNK, OUTPUT, PROMPT, Fleet, Streams

STAGES = {
    "queued": ("prefills", "hold_step", 0),
    "prefilling": ("prefills", "hold_step", CHUNK),
    "in transfer": ("decodes", "hold_read", 0),
    "decoding": ("decodes", "hold_step", PROMPT + OUTPUT // 2),
}
MOMENTS = [
    (role, stage)
    for role in ("prefill", "decode")
    for stage in STAGES
    if (role, stage) != ("prefill", "decoding")
]


@pytest.fixture(scope="module")
def shared():
    with Fleet().start(prefill=2, decode=2) as fleet:
        fleet.streams = Streams(fleet)
        yield fleet


@pytest.fixture
def fleet(shared):
    yield shared
    shared.let_go()
    for worker in shared.workers:
        if not worker.alive or not shared.is_ready(worker):
            worker.restart()
    shared.wait_ready()


def bring_to(fleet, role, stage):
    """Stop the streams at this stage, and return a worker of this role that has some of them."""
    group, switch, position = STAGES[stage]
    fleet.hold(getattr(fleet, group), switch, position)
    fleet.streams.begin()
    fleet.wait_active("decode", len(fleet.streams))
    if stage != "decoding":
        fleet.wait_active("prefill", len(fleet.streams))
    holding = fleet.wait_holding(getattr(fleet, group))
    candidates = holding if holding[0].role == role else getattr(fleet, f"{role}s")
    return max(candidates, key=lambda worker: worker.stats()["requests_active"])


@pytest.mark.parametrize(("role", "stage"), MOMENTS)
def test_killed(fleet, role, stage):
    victim = bring_to(fleet, role, stage)
    moved, deaths = fleet.failovers(), fleet.incidents(kind="worker_died")

    victim.kill()
    fleet.let_go()

    fleet.streams.assert_undisturbed()
    assert fleet.failovers() > moved
    assert fleet.incidents(kind="worker_died") == deaths + 1, "only its silence was noticed"
    fleet.wait_idle()


@pytest.mark.parametrize(("role", "stage"), MOMENTS)
def test_frozen(fleet, role, stage):
    victim = bring_to(fleet, role, stage)
    moved = fleet.failovers()

    victim.freeze()
    fleet.let_go()

    fleet.streams.assert_undisturbed()
    assert fleet.failovers() > moved
    victim.thaw()
    fleet.wait_ready().wait_idle()


@pytest.mark.parametrize(("role", "stage"), MOMENTS)
def test_drained(fleet, role, stage):
    victim = bring_to(fleet, role, stage)
    deaths = fleet.incidents(kind="worker_died")

    victim.drain()
    wait_until(lambda: victim.status("/ready") != 200, "it to turn unready")
    fleet.let_go()

    fleet.streams.assert_undisturbed()
    assert victim.wait_for_exit() == 0
    assert fleet.incidents(kind="worker_died") == deaths
    fleet.wait_idle()


def test_a_draining_prefill_worker_delivers_its_leased_pages(fleet):
    computed = fleet.total("prefill", "generated_tokens") + len(fleet.streams)
    leaving = bring_to(fleet, "prefill", "in transfer")
    wait_until(lambda: fleet.total("prefill", "generated_tokens") == computed, "every prefill")
    moved, handoffs = fleet.failovers(), fleet.total("decode", "handoffs")

    leaving.drain()
    wait_until(lambda: not fleet.is_ready(leaving), "it to turn unready")
    assert leaving.stats()["kv_tokens_used"] >= PROMPT
    fleet.let_go()

    fleet.streams.assert_undisturbed()
    assert leaving.wait_for_exit() == 0
    assert fleet.failovers() == moved
    assert fleet.total("decode", "handoffs") - handoffs == len(fleet.streams)


def test_sigterm_to_a_decode_and_then_a_prefill_worker(fleet):
    decode = bring_to(fleet, "decode", "in transfer")
    prefill = max(fleet.prefills, key=lambda worker: worker.stats()["requests_active"])

    for worker in decode, prefill:
        worker.drain()
        wait_until(lambda worker=worker: not fleet.is_ready(worker), "it to turn unready")
    fleet.let_go()

    fleet.streams.assert_undisturbed()
    assert [decode.wait_for_exit(), prefill.wait_for_exit()] == [0, 0]
    fleet.assert_clean()


def test_with_no_prefill_worker_left_decode_prefills_and_a_metric_says_so(fleet):
    def alone():
        return fleet.routers[0].metric("baton_router_attempts_total", route="decode_only")

    bring_to(fleet, "prefill", "prefilling")
    plans, tokens = alone(), fleet.total("decode", "prefill_tokens")

    for worker in fleet.prefills:
        worker.kill()

    fleet.streams.assert_undisturbed()
    assert alone() - plans == len(fleet.streams)
    assert fleet.total("decode", "prefill_tokens") - tokens == len(fleet.streams) * PROMPT


def test_with_no_worker_left_streams_wait_for_one_to_return(fleet):
    bring_to(fleet, "decode", "decoding")

    for worker in fleet.workers:
        worker.kill()
    wait_until(lambda: fleet.routers[0].status("/ready") == 503, "the router to turn unready")
    fleet.let_go()
    fleet.decodes[0].start()

    fleet.streams.assert_undisturbed()
