"""Finding workers, and sharing the work among them."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from common.wire.info import Compatibility
from common.wire.messages import PROTOCOL_VERSION
from common.wire.secret import SECRET_VARIABLE
from tests.e2e.router.hosts import NAME
from tests.support.cluster import SECRET, wait_until


def ready(router):
    return {worker["address"] for worker in router.get("/workers") if worker["ready"]}


def test_addresses_in_every_form(rig):
    workers = a, b, c, d = [rig.worker() for _ in range(4)]
    flags = [f"{a.address}, http://{b.address}/", f"localhost:{c.port}", d.address, a.address]
    router = rig.router(decode=flags)
    wait_until(lambda: ready(router) == {worker.address for worker in workers}, "all four")
    assert [worker["role"] for worker in router.get("/workers")] == ["decode"] * 4


def test_a_worker_on_ipv6(rig):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    worker = rig.worker(host="::1")
    router = rig.router(worker)
    assert ready(router) == {f"[::1]:{worker.port}"}
    assert router.client.complete([5], 2).tokens == [5, 5]


def test_a_name_is_followed_as_its_addresses_change(rig, tmp_path):
    def publish(answer):
        (tmp_path / "next").write_text(json.dumps(answer))
        (tmp_path / "next").rename(tmp_path / "hosts")

    old = rig.worker(host="127.0.0.2")
    new = rig.worker(host="127.0.0.3", port=old.port)
    router = rig.unstarted(decode=[f"{NAME}:{old.port}"])
    router.module, router.env["BATON_TEST_HOSTS"] = (
        "tests.e2e.router.hosts",
        str(tmp_path / "hosts"),
    )
    publish(["127.0.0.2"])
    router.start().wait_ready()
    old.pause_at = 1
    stream = router.client.stream([5, 6], 4).read(1)

    publish(["127.0.0.2", "127.0.0.3"])
    wait_until(lambda: ready(router) == {old.address, new.address}, "both addresses")
    publish(socket.EAI_AGAIN)
    wait_until(lambda: any("cannot resolve" in line for line in router.log), "the warning")
    assert router.client.complete([7], 2).tokens == [7, 7]
    assert ready(router) == {old.address, new.address}

    publish(["127.0.0.3"])
    wait_until(lambda: ready(router) == {new.address}, "the old address to go")
    router.client.complete_all([[7]] * 8, 2)
    old.pause_at = None
    assert stream.finish().tokens == [5, 6, 5, 6]
    assert (len(old.jobs), len(new.jobs)) == (1, 9)
    wait_until(lambda: len(router.get("/workers")) == 1, "the old worker to be forgotten")


def test_a_request_waits_for_a_worker_that_returns(rig):
    first = rig.worker()
    router = rig.router(first)
    first.pause_at = 3
    stream = router.client.stream([5, 6], 6).read(3)
    first.close()
    wait_until(lambda: router.status("/ready") == 503, "the loss to be noticed")
    with ThreadPoolExecutor() as pool:
        later = pool.submit(router.client.complete, [7], 2)
        wait_until(lambda: router.metric("baton_router_requests_open") == 2, "the second request")
        second = rig.worker(port=first.port)
        assert (stream.finish().tokens, later.result().tokens) == ([5, 6] * 3, [7, 7])
    assert sorted(job.output for job in second.jobs) == [[], [5, 6, 5]]


def test_streams_go_to_the_decode_worker_with_the_fewest(rig):
    workers = a, b = rig.worker(), rig.worker()
    router = rig.router(*workers)
    a.pause_at = b.pause_at = 1
    streams = [router.client.stream([5], 2).read(1) for _ in range(20)]
    assert (len(a.open), len(b.open)) == (10, 10)
    a.pause_at = None
    wait_until(lambda: {w["requests"] for w in router.get("/workers")} == {0, 10}, "a to finish")
    a.pause_at = 1
    streams += [router.client.stream([5], 2).read(1) for _ in range(10)]
    assert (len(a.open), len(b.open)) == (10, 10)
    a.pause_at = b.pause_at = None
    assert [stream.finish().tokens for stream in streams] == [[5, 5]] * 30


def test_prompts_go_to_the_prefill_worker_with_the_fewest_tokens(rig):
    workers = a, b, _ = rig.worker("prefill"), rig.worker("prefill"), rig.worker("decode")
    router = rig.router(*workers)
    a.pause_at = b.pause_at = 0
    streams = [router.client.stream([5] * length, 1) for length in (1000, 100, 100, 100)]
    wait_until(lambda: len(a.jobs + b.jobs) == len(streams), "the jobs")
    assert sorted([len(job.prompt) for job in w.jobs] for w in (a, b)) == [[100] * 3, [1000]]


def test_roles_that_cannot_be_paired_are_explained_once_in_the_log(rig):
    prefill = rig.worker("prefill")
    decode = rig.worker(compatibility=replace(prefill.info.compatibility, page_size=64))
    router, words = rig.unstarted(prefill, decode).start(), "page_size is 16 and 64"
    wait_until(lambda: any(words in line for line in router.log), "the explanation")
    assert words in router.http.post("/v1/completions", json={"prompt": [5]}).text
    # The router reviews its pairs at every tick, and several ticks pass between two Pings.
    receive, pings = decode.receive, []
    decode.receive = lambda sender, ping: (pings.append(ping), receive(sender, ping))
    wait_until(lambda: len(pings) >= 2, "two heartbeats")
    assert sum(words in line for line in router.log) == 1


def test_a_worker_without_a_partner_says_why(rig):
    prefill, decode = rig.worker("prefill"), rig.worker()
    odd = rig.worker(compatibility=replace(prefill.info.compatibility, page_size=64))
    workers = rig.router(prefill, decode, odd).get("/workers")
    problems = {worker["address"]: worker["problem"] for worker in workers if "problem" in worker}
    assert list(problems) == [odd.address] and "page_size is 16 and 64" in problems[odd.address]


def test_a_worker_that_lacks_the_routers_secret_is_explained(rig):
    router = rig.unstarted(rig.worker(has_secret=False))
    router.env[SECRET_VARIABLE] = SECRET.text
    router.start()
    wait_until(lambda: any("has no cluster secret" in line for line in router.log), "the reason")
    assert "--secret-file" in router.get("/workers")[0]["problem"]


def test_the_models_stay_listed_while_the_only_decode_worker_is_away(rig):
    worker = rig.worker()
    router = rig.router(worker)
    wait_until(lambda: any(line.endswith("INFO ready") for line in router.log), "the log line")
    worker.close()
    wait_until(lambda: router.status("/ready") == 503, "the loss to be noticed")
    (card,) = router.get("/v1/models")["data"]
    assert card == router.get(f"/v1/models/{worker.info.served_model_name}")


def test_a_request_does_without_prefill_rather_than_outwait_its_deadline(rig):
    absent = rig.worker("prefill")
    absent.close()
    router = rig.unstarted(absent, rig.worker(), worker_wait=0.3, prefill_wait=600).start()
    wait_until(lambda: router.status("/workers") and ready(router), "the decode worker")
    assert router.status("/ready") == 503
    assert router.client.complete([5], 2).tokens == [5, 5]


def test_workers_that_cannot_be_used_are_explained_and_the_rest_serve(rig):
    future = Compatibility(PROTOCOL_VERSION + 1, "", "", "", "", "", "", 16, 0)
    unusable = {
        "list it under --prefill": rig.worker("prefill"),
        "run releases that match": rig.worker(compatibility=future),
        "tokenizer cannot be loaded": rig.worker(
            served_model_name="broken", files={"tokenizer.json": b"{"}
        ),
        "not the name of a tokenizer's file": rig.worker(
            served_model_name="code", files={"tokenization.py": b""}
        ),
    }
    router = rig.router(decode=[w.address for w in (*unusable.values(), rig.worker())])

    def explained():
        problems = {w["address"]: w.get("problem", "") for w in router.get("/workers")}
        return all(words in problems[worker.address] for words, worker in unusable.items())

    wait_until(explained, lambda: router.get("/workers"))
    assert router.client.complete([5], 2).tokens == [5, 5]
    assert len(ready(router)) == 1
