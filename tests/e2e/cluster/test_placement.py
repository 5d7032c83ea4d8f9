"""The default policy, with a prefill and a decode worker that do not share a device."""

import os

import pytest

from tests.support.fleet import Fleet, wait_until

CORES, ROWS, SHORT, LONG = sorted(os.sched_getaffinity(0)), 4, 20, 200
PATIENT = 2
"""The router that keeps short prompts on the decode worker, however slow its steps have been."""
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="each worker needs a core")


@pytest.fixture(scope="module")
def shared():
    with Fleet(page_size=16, chunk_tokens=64, itl_target_ms=5000) as cluster:
        cluster.add_prefill()
        start_apart(cluster.add_decode(max_running_requests=ROWS))
        cluster.add_router(local_prefill_tokens=2 * SHORT)
        cluster.add_router(local_prefill_tokens=2 * SHORT, policy="cache-aware")
        cluster.add_router(local_prefill_tokens=2 * SHORT, ttft_target_ms=600_000)
        cluster.start(routers=3)
        yield cluster


def start_apart(worker):
    os.sched_setaffinity(worker.start().process.pid, CORES[-1:])


@pytest.fixture
def fleet(shared):
    def is_measured():
        shared.client.complete_anew(list(range(LONG)), 2)
        return all(routes_of(shared, [SHORT], at) == {"local_prompt": 1} for at in (0, PATIENT))

    wait_until(is_measured, "the router to hear of the prefill worker's costs")
    yield shared
    shared.let_go()
    shared.wait_idle()


def attempts(fleet, route, router=0):
    return fleet.routers[router].metric("baton_router_attempts_total", route=route)


def routes_of(fleet, lengths, router=0):
    """Sends these prompts one by one, and compares their answers with the reference's."""
    routes = "handoff", "local_prompt", "prefill_decodes"
    before = {route: attempts(fleet, route, router) for route in routes}
    for case in fleet.reference.cases(lengths, 8):
        assert fleet.routers[router].client.complete_anew(case.prompt, 8).tokens == case.expected
    counts = {route: attempts(fleet, route, router) - before[route] for route in routes}
    return {route: count for route, count in counts.items() if count}


def send(fleet, case, router=0):
    complete = fleet.routers[router].client.complete_anew
    return fleet.background.submit(complete, case.prompt, len(case.expected))


def test_a_long_prompt_is_handed_off_and_a_short_one_is_not(fleet):
    before = fleet.total("decode", "handoffs")
    assert routes_of(fleet, [LONG, SHORT, LONG + 1]) == {"handoff": 2, "local_prompt": 1}
    assert fleet.total("decode", "handoffs") == before + 2


def test_the_pure_split_hands_off_both(fleet):
    assert routes_of(fleet, [LONG, SHORT], router=1) == {"handoff": 2}


def test_a_long_prompt_leaves_a_busy_prefill_worker(fleet):
    case, prefill = fleet.reference.case(LONG, 8), fleet.prefills[0]
    prefill.switches.set("slow_step", 0.1)
    before = attempts(fleet, "local_prompt")

    def overflows():
        sent = [send(fleet, case) for _ in range(3)]
        assert [each.result().tokens for each in sent] == [case.expected] * 3
        return attempts(fleet, "local_prompt") > before

    wait_until(overflows, "a long prompt on the decode worker")


def fill_decode_and_stream_from_prefill(fleet, case):
    """Returns the requests that fill the held decode worker, and a stream that prefill holds."""
    router = fleet.routers[PATIENT]
    wait_until(
        lambda: not any(worker["other_routers_requests"] for worker in router.get("/workers")),
        "the router to hear that the workers are empty",
    )
    fleet.hold(fleet.decodes, "hold_step")
    filling = [send(fleet, case, PATIENT) for _ in range(ROWS)]
    fleet.wait_active("decode", ROWS)
    wait_until(lambda: not fleet.total("prefill", "requests_active"), "an idle prefill worker")
    wait_until(lambda: router.get("/workers")[0]["load"] < 0.3, "its load to fall")
    fleet.hold(fleet.prefills, "hold_step", SHORT + 10)
    before = attempts(fleet, "prefill_decodes", PATIENT)
    stream = router.client.stream(case.prompt, len(case.expected)).read(3)
    assert attempts(fleet, "prefill_decodes", PATIENT) == before + 1
    return filling, stream


def test_a_prefill_worker_decodes_beside_its_hand_offs_while_decode_is_full(fleet):
    case, long = fleet.reference.case(SHORT, 60), fleet.reference.case(LONG, 8)
    filling, stream = fill_decode_and_stream_from_prefill(fleet, case)
    handed = send(fleet, long, router=1)
    fleet.wait_active("prefill", 2)
    fleet.prefills[0].switches.clear()

    assert stream.finish().tokens == case.expected

    fleet.let_go()
    assert handed.result().tokens == long.expected
    assert [each.result().tokens for each in filling] == [case.expected] * ROWS
    fleet.assert_clean()


def test_its_stream_outlives_it(fleet):
    case = fleet.reference.case(SHORT, 60)
    filling, stream = fill_decode_and_stream_from_prefill(fleet, case)

    fleet.prefills[0].kill()
    fleet.let_go()

    assert stream.finish().tokens == case.expected
    assert [each.result().tokens for each in filling] == [case.expected] * ROWS
