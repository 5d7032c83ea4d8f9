"""Short requests beside floods of long ones, all from one address."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from uuid import uuid4

import pytest
from typer.testing import CliRunner

from baton.cli import app
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet

ROWS, POOL, ENDLESS = 32, 32768, 30_000
LONG = {"ignore_eos": True, "stream": False}
OPEN_ENDED = LONG | {"stop": "no model writes this"}


@pytest.fixture(scope="module")
def shared():
    with Fleet(kv_tokens=POOL, max_running_requests=ROWS) as fleet:
        fleet.add_prefill()
        decode = fleet.add_decode()
        fleet.add_router(max_requests=2048)
        fleet.add_router([decode])
        fleet.start()
        fleet.split, fleet.colocated = fleet.routers
        yield fleet


@pytest.fixture
def fleet(shared):
    with ExitStack() as shared.connections:
        yield shared
    shared.let_go()
    shared.wait_idle()
    assert shared.incidents() == shared.failovers() == 0


def flood(fleet, bodies, path="/v1/completions", router=None):
    """Each on a connection of its own, which stays open until the test ends."""
    router = router or fleet.split
    expected = router.metric("baton_router_requests_open") + len(bodies)
    for body in bodies:
        connection = fleet.connections.enter_context(closing(HTTPConnection(router.address)))
        connection.request("POST", path, json.dumps(body))
    wait_until(lambda: router.metric("baton_router_requests_open") == expected, "the flood")
    wait_until(lambda: fleet.total("decode", "requests_waiting"), "a full decode worker")


def assert_answered_before(fleet, role, counter, most, router=None, limit=4):
    """Without a `limit`, the answer ends at a stop token."""
    [case], client = fleet.reference.cases([12], 4), (router or fleet.split).client
    fields = {} if limit else {"stop_token_ids": case.expected[-1:]}
    before = fleet.total(role, counter)
    output = client.complete(case.prompt, limit, cache_salt=uuid4().hex, **fields)
    assert output.tokens == case.expected[: len(output.tokens)]
    assert output.finish_reason == ("length" if limit else "stop")
    assert fleet.total(role, counter) - before < most


# With ignore_eos, the router refuses at once an answer of more than 4,000,000 tokens in all.
BATCH = {"input_ids": [[5]] * 500, "sampling_params": {"max_new_tokens": 8000, "ignore_eos": True}}
FLOODS = {
    "choices": ([{"prompt": ["a"] * 8, "n": 128, "max_tokens": 3900} | LONG], "/v1/completions"),
    "prompts": ([{"prompt": [[5]] * 1024} | OPEN_ENDED], "/v1/completions"),
    "batch": ([BATCH], "/generate"),
    "requests": ([{"prompt": [5]} | LONG] * 200, "/v1/completions"),
    "look-alikes": ([{"prompt": [5]} | OPEN_ENDED] * 200, "/v1/completions"),
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_short_request_passes_long_answers_that_hold_every_row(fleet, kind):
    # A step takes 20 ms, so no long answer ends, or runs out of pages, in 500 of them.
    fleet.decodes[0].switches.set("slow_step", 0.02)
    flood(fleet, *FLOODS[kind])
    for limit in 4, None:
        assert_answered_before(fleet, "decode", "steps", 400, limit=limit)
    steps, tokens = (fleet.total("decode", name) for name in ("steps", "generated_tokens"))
    wait_until(lambda: fleet.total("decode", "steps") > steps + 20, "further steps")
    assert fleet.total("decode", "generated_tokens") - tokens > 15 * ROWS, "the flood lost its rows"


def test_a_short_request_passes_long_answers_that_hold_every_page(fleet):
    fleet.decodes[0].switches.set("slow_step", 0.02)
    prompts = [fleet.reference.random_prompt(600, seed) for seed in range(40)]
    before = fleet.total("decode", "preemptions")
    flood(fleet, [{"prompt": prompt, "max_tokens": ENDLESS} | LONG for prompt in prompts])
    fleet.wait_active("decode", len(prompts))
    assert fleet.decodes[0].stats()["requests_waiting"] > len(prompts) - ROWS
    assert_answered_before(fleet, "decode", "steps", 400, limit=None)
    assert fleet.total("decode", "preemptions") > before


@pytest.mark.parametrize(
    ("role", "max_tokens"), [("prefill", 1), ("prefill", 100), ("decode", 100)]
)
def test_a_short_request_passes_long_prompts_between_the_chunks_of_one(fleet, role, max_tokens):
    router = fleet.split if role == "prefill" else fleet.colocated
    worker, length = fleet.workers[role == "decode"], POOL // 2 - 600
    worker.switches.set("slow_step", 0.05)
    prompts = [fleet.reference.random_prompt(length, (role, max_tokens, n)) for n in range(4)]
    body = {"prompt": prompts, "max_tokens": max_tokens} | LONG
    connection = fleet.connections.enter_context(closing(HTTPConnection(router.address)))
    before = fleet.total(role, "prefill_tokens")
    connection.request("POST", "/v1/completions", json.dumps(body))
    wait_until(lambda: fleet.total(role, "prefill_tokens") > before, "the first chunk")

    assert_answered_before(fleet, role, "prefill_tokens", length // 2, router, limit=None)


def test_streams_that_give_way_go_on_unchanged(fleet):
    cases, [short] = fleet.reference.cases([20] * ROWS, 150), fleet.reference.cases([9], 4)
    before = fleet.total("decode", "preemptions")
    fleet.decodes[0].switches.set("slow_step", 0.1)
    streams = [fleet.client.stream(case.prompt, 150) for case in cases]
    for stream in streams:
        stream.read(3)

    fleet.client.assert_right([short])
    fleet.let_go()

    assert [stream.finish().tokens for stream in streams] == [case.expected for case in cases]
    assert fleet.total("decode", "preemptions") == before + 1


def test_a_few_bodies_that_fill_the_router_lock_nobody_out(fleet):
    fleet.decodes[0].switches.set("slow_step", 0.02)
    [body], path = FLOODS["choices"]
    flood(fleet, [body] * 2)
    wait_until(lambda: fleet.split.metric("baton_router_requests_queued") > 1500, "both bodies")
    assert fleet.split.http.post(path, json=body | {"prompt": "a", "n": 2}).status_code == 429
    assert_answered_before(fleet, "decode", "steps", 400)


def test_status_names_decode_when_its_device_limits_it_and_not_for_one_stream():
    def status():
        shown = CliRunner().invoke(app, ["status", fleet.routers[0].url, "--json"]).output
        return json.loads(shown)

    def begin(streams):
        for _ in range(streams):
            connections.enter_context(closing(fleet.send_and_stay([5] * 100, ENDLESS)))

    with Fleet(kv_tokens=1 << 20).start() as fleet, ExitStack() as connections:
        begin(1)
        wait_until(lambda: fleet.total("decode", "steps") > 1000, "one stream to keep it busy")
        assert status()["roles"]["decode"]["load"] < 0.05

        begin(23)
        wait_until(lambda: status()["bottleneck"] == "decode", status, 60)
        assert fleet.total("decode", "kv_tokens_used") < 1 << 19
        assert fleet.decodes[0].metric("baton_worker_load") > 0.5
