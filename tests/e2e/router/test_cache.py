"""The prefix cache as clients and operators see it."""

import json

import httpx
import msgspec
import pytest

from common.wire.messages import CacheChanges
from common.wire.prefix import page_keys, root_key
from tests.support.cluster import wait_until

TEXT = "a prompt that is longer than what the workers say they had cached"
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 3},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 3},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 3},
    "/generate": {"text": TEXT, "sampling_params": {"max_new_tokens": 3}},
}
routes = pytest.mark.parametrize("path", BODIES)


@pytest.fixture
def hits(prefill, decode):
    prefill.cached = decode.cached = 5
    yield
    prefill.cached = decode.cached = 0


def cached_tokens(router, path, **fields):
    if fields.get("stream") and "completions" in path:
        fields["stream_options"] = {"include_usage": True}
    text = httpx.post(router.url + path, json=BODIES[path] | fields).raise_for_status().text
    events = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    last = json.loads(events[-1] if events else text)
    if path == "/generate":
        return last["meta_info"]["cached_tokens"]
    if path == "/v1/responses":
        return last.get("response", last)["usage"]["input_tokens_details"]["cached_tokens"]
    return last["usage"]["prompt_tokens_details"]["cached_tokens"]


@routes
@pytest.mark.parametrize("stream", [False, True])
def test_every_route_takes_a_salt_and_reports_cached_tokens(router, decode, hits, path, stream):
    assert cached_tokens(router, path, stream=stream, cache_salt="tenant é") == 5
    assert decode.jobs[-1].cache_salt == "tenant é"


@routes
def test_a_miss_is_reported_as_zero(router, decode, path):
    assert cached_tokens(router, path, cache_salt=None) == 0
    assert decode.jobs[-1].cache_salt == ""


def test_cached_tokens_count_once_for_each_prompt_and_never_exceed_it(router, hits):
    before = router.metric("baton_router_cached_tokens_total")
    assert cached_tokens(router, "/v1/completions", prompt=[[9] * 20, [8] * 3], n=3) == 5 + 3
    assert router.metric("baton_router_cached_tokens_total") == before + 8


@routes
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"cache_salt": 7}, "cache_salt"),
        ({"cache_salt": "x" * 1025}, "cache_salt"),
        ({"cache_salt": "\ud800"}, None),
        ({"extra_key": "tenant"}, "extra_key"),
    ],
)
def test_a_bad_salt_is_refused(router, path, fields, param):
    answer = httpx.post(router.url + path, content=json.dumps(BODIES[path] | fields))
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)


def test_a_new_router_learns_a_cache_and_survives_its_being_wrong(rig):
    prompt = [5 + index % 400 for index in range(20_001)]
    sizes = {"prefix_cache": True, "max_model_len": 30_000}
    prefill, decode = rig.worker("prefill", **sizes), rig.worker("decode", **sizes)
    decode.cache = dict.fromkeys(page_keys(prompt, 16, root_key("", "")))
    decode.cache_serial = 7
    router = rig.router(prefill, decode, policy="round-robin", local_prefill_tokens=8)
    wait_until(lambda: router.metric("baton_router_cache_index_pages") == 1250, "the index")
    assert [worker["cached_pages"] for worker in router.get("/workers")] in ([0, 1250], [1250, 0])
    assert router.metric("baton_router_cache_index_repairs_total") >= 1

    assert router.client.complete(prompt, 3).tokens == prompt[:3]
    assert router.metric("baton_router_attempts_total", route="local_tail") == 1
    assert not prefill.jobs

    decode.refuses_tails = True
    assert router.client.complete(prompt, 3).tokens == prompt[:3]
    assert router.metric("baton_router_tails_refused_total") == len(prefill.jobs) == 1
    assert not [line for line in router.log if "WARNING" in line]

    decode.send_raw(msgspec.msgpack.encode(CacheChanges(8, [], [], whole=True)))
    wait_until(lambda: router.metric("baton_router_cache_index_pages") == 0, "the flush")


def test_a_flush_needs_the_admin_key_reaches_every_worker_and_names_any_that_failed(rig):
    workers = [rig.worker(role) for role in ("prefill", "decode", "decode")]
    router = rig.router_of_two_processes(*workers, api_key="client", admin_key="admin")

    def flush(method="POST", key="admin"):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.request(method, f"{router.url}/flush_cache", headers=headers, timeout=30)

    assert [flush(method, "client").status_code for method in ("GET", "POST")] == [401, 401]
    for method in "GET", "POST":
        answer = flush(method).raise_for_status().json()
        assert sorted(answer["flushed"]) == sorted(worker.address for worker in workers)
    assert [worker.flushes for worker in workers] == [[None, None]] * 3  # No key is passed on.

    workers[1].close()
    answer = flush()
    assert answer.status_code == 503
    assert list(answer.json()["failed"]) == [workers[1].address]
    assert workers[1].address in answer.json()["error"]["message"]
    assert len(workers[0].flushes) == len(workers[2].flushes) == 3
