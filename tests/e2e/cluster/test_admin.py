"""Changing a fleet of real workers while it serves."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model


@pytest.fixture(scope="module")
def fleet():
    with Cluster(tiny_model(), kv_tokens=16384).start(prefill=1, decode=2) as cluster:
        cluster.cases = cluster.reference.cases([20, 90, 150, 300], 40)
        yield cluster


@contextmanager
def under_load(fleet, router):
    """Every answer must be right, and no fault may be counted."""
    over, answers = Event(), []

    def keep_asking(case):
        while not over.is_set():
            assert router.client.complete_anew(case.prompt, 40, True).tokens == case.expected
            answers.append(case)

    def let_some_end():
        count = len(answers) + 2 * len(clients)
        wait_until(lambda: len(answers) >= count or any(c.done() for c in clients), "answers", 120)

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_asking, case) for case in fleet.cases * 2]
        try:
            let_some_end()
            yield let_some_end
        finally:
            over.set()
    for client in clients:
        client.result()
    assert router.metric("baton_router_incidents_total") == 0


def change(router, method, worker, action="", status=200, **options):
    path = f"/workers/{worker.address}{action}"
    answer = router.http.request(method, path, params=options, timeout=90)
    assert answer.status_code == status, answer.text
    return answer.json()


def roles(router):
    return sorted(worker["role"] for worker in router.get("/workers") if worker["ready"])


def test_workers_change_roles_under_load_and_keep_process_and_cache(fleet):
    [router], [prefill], [_, decode] = fleet.routers, fleet.prefills, fleet.decodes
    with under_load(fleet, router) as let_some_end:
        assert change(router, "POST", decode, "/role/prefill", seconds=0)["role"] == "prefill"
        assert decode.stats()["kv_tokens_cached"]
        assert change(router, "POST", prefill, "/role/decode")["role"] == "decode"
        computed = decode.stats()["prefill_tokens"]
        let_some_end()
        assert decode.stats()["prefill_tokens"] > computed
        assert prefill.stats()["kv_bytes_received"]

        change(router, "POST", decode, "/role/decode")
        change(router, "POST", prefill, "/role/prefill", seconds=0)
        handoffs = decode.stats()["handoffs"]
        let_some_end()
        assert decode.stats()["handoffs"] > handoffs
    assert [sum(" loading " in line for line in w.log) for w in fleet.workers] == [1, 1, 1]
    fleet.wait_idle()


def test_a_drained_worker_stays_up_and_idle_until_it_resumes(fleet):
    [router], [other, decode] = fleet.routers, fleet.decodes
    with under_load(fleet, router) as let_some_end:
        assert change(router, "POST", decode, "/drain", seconds=0)["state"] == "draining"
        assert (decode.status("/health"), decode.status("/ready")) == (200, 503)
        for method, action in ("POST", "/drain"), ("POST", "/role/prefill"), ("DELETE", ""):
            refusal = change(router, method, other, action, status=409)
            assert refusal["error"]["code"] == "last_decode_worker"
        generated = decode.stats()["generated_tokens"]
        let_some_end()
        assert decode.stats()["generated_tokens"] == generated

        assert change(router, "POST", decode, "/resume")["ready"]
        let_some_end()
        assert decode.stats()["generated_tokens"] > generated


def test_workers_are_added_and_removed_in_every_process_of_a_router(fleet):
    [prefill], [first, second] = fleet.prefills, fleet.decodes
    router = fleet.add_router([prefill, first], processes=2).start()

    def everywhere(addresses):
        views = [{w["address"] for w in router.get("/workers") if w["ready"]} for _ in range(20)]
        return views == [addresses] * 20

    wait_until(lambda: router.status("/ready") == 200, "the router", 120)
    wait_until(lambda: everywhere({prefill.address, first.address}), "its processes", 120)
    with under_load(fleet, router) as let_some_end:
        assert change(router, "PUT", second)["role"] == "decode"
        wait_until(lambda: everywhere({w.address for w in fleet.workers}), "it to be added")
        assert change(router, "DELETE", first)["state"] == "removed"
        wait_until(lambda: everywhere({prefill.address, second.address}), "it to be removed")
        let_some_end()
    router.kill()


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("PUT", "/workers/no-port", 400, "host:port"),
        ("PUT", "/workers/{router}", 400, "give the HTTP port of a Baton worker"),
        ("POST", "/workers/{router}/drain", 404, "GET /workers"),
        ("POST", "/workers/{worker}/role/both", 400, "prefill or decode"),
        ("POST", "/workers/{worker}/drain?seconds=nan", 400, "seconds must be"),
        ("POST", "/workers/{worker}/drain?timeout=1", 400, "takes no 'timeout'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(fleet, method, path, status, words):
    router = fleet.routers[0]
    path = path.format(router=router.address, worker=fleet.prefills[0].address)
    answer = router.http.request(method, path)
    assert (answer.status_code, words in answer.json()["error"]["message"]) == (status, True)
    assert roles(router) == ["decode", "decode", "prefill"]


def test_without_an_admin_key_no_web_page_changes_the_fleet(fleet):
    path = f"/workers/{fleet.prefills[0].address}/drain"
    answer = fleet.routers[0].http.post(path, headers={"Origin": "http://page.test"})
    assert (answer.status_code, fleet.prefills[0].status("/ready")) == (403, 200)
    image = fleet.routers[0].http.get("/flush_cache", headers={"Sec-Fetch-Site": "cross-site"})
    assert image.status_code == 403


def test_two_drains_at_once_leave_a_decode_worker(fleet):
    router = fleet.routers[0]
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda w: router.http.post(f"/workers/{w.address}/drain"), fleet.decodes)
        assert sorted(answer.status_code for answer in answers) == [200, 409]
    for worker in fleet.decodes:
        change(router, "POST", worker, "/resume")


def test_auto_balance_gives_prefill_a_worker_when_prompts_queue(fleet):
    router = fleet.add_router(auto_balance=True, balance_seconds=1).start().wait_ready()
    prompt, over = fleet.reference.random_prompt(1500, 0), Event()

    def keep_asking():
        while not over.is_set():
            assert len(router.client.complete_anew(prompt, 2).tokens) == 2

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            wait_until(lambda: roles(router).count("prefill") == 2, "a switch", 120)
        finally:
            over.set()
    for client in clients:
        client.result()
    wait_until(lambda: roles(fleet.routers[0]) == roles(router), "the other router to follow")
