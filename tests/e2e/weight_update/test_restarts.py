"""What answers after an update when the only decode worker, and then the router, is replaced."""

import shutil

import pytest

from tests.e2e.weight_update.trainer import copy_with, post, tensors_of, upload
from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.reference import Reference

DISK, NORM = "/update_weights_from_disk", "model.layers.1.input_layernorm.weight"


@pytest.fixture(scope="module")
def whole_cluster():
    with Cluster(tiny_model(), kv_tokens=1024) as cluster:
        yield cluster.start(worker_wait=1, prefill_wait=0)


@pytest.fixture
def cluster(whole_cluster):
    post(whole_cluster.routers[0], DISK, model_path=str(tiny_model()))
    return whole_cluster.wait_ready()


@pytest.fixture(scope="module")
def other_norm(tmp_path_factory):
    """The first checkpoint with one norm's weights changed, and those."""
    norm = {NORM: -tensors_of(tiny_model())[NORM]}
    return copy_with(tiny_model(), tmp_path_factory.mktemp("norm") / "model", norm), norm


def is_told(worker):
    return worker.get("/info")["last_update"] is not None


def assert_serves(cluster, folder):
    cases = Reference(folder).cases([40], 8)
    assert folder == tiny_model() or cases != Reference(tiny_model()).cases([40], 8)
    cluster.client.assert_right(cases)


def assert_refuses(cluster, reason):
    router = cluster.routers[0]

    def problems():
        return [worker.get("problem", "") for worker in router.get("/workers")]

    wait_until(lambda: any(reason in problem for problem in problems()), problems)
    wait_until(lambda: reason in router.http.get("/ready").text, "the router to be unready")
    answer = router.http.post("/v1/completions", json={"prompt": [1, 2, 3]})
    assert answer.status_code == 503 and reason in answer.json()["error"]["message"]


def test_an_unnamed_update_outlives_the_decode_worker_and_the_router(cluster, tmp_path):
    [router], [decode] = cluster.routers, cluster.decodes
    folder = shutil.copytree(tiny_model(seed=1), tmp_path / "model")
    assert post(router, DISK, model_path=str(folder))["weight_version"] == "0"
    router.kill()
    decode.restart()
    router.start()
    wait_until(lambda: router.status("/ready") == 200, "the decode worker to catch up")
    assert_serves(cluster, folder)

    shutil.copytree(tiny_model(seed=2), folder, dirs_exist_ok=True)
    decode.restart()
    assert_refuses(cluster, "has other weights by now")
    shutil.copytree(tiny_model(seed=1), folder, dirs_exist_ok=True)
    cluster.wait_ready()
    assert_serves(cluster, folder)


def test_tensors_that_no_worker_has_any_more_must_be_sent_again(cluster, other_norm):
    [router], (folder, norm) = cluster.routers, other_norm
    upload(router, norm)
    for worker in cluster.workers:
        worker.kill()
    for worker in cluster.workers:
        worker.start()
    for worker in cluster.workers:
        wait_until(lambda w=worker: w.status("/ready") == 200 and is_told(w), "word of it")
    assert_refuses(cluster, "did not come from disk")
    assert router.metric("baton_router_incidents_total", kind="update_lost")

    router.kill()
    router.start()
    wait_until(lambda: router.status("/health") == 200, "the router")
    assert_refuses(cluster, "did not come from disk")
    assert "repeat" in post(router, "/update_weight_version", 400, new_version="1")["message"]
    assert not upload(router, norm)["left_out"]
    assert_serves(cluster, folder)


def test_a_rollout_takes_over_after_an_update_and_shares_no_kv(cluster, other_norm):
    """The prefill worker's weights differ from the new decode worker's in one norm alone."""
    [router], [decode], (folder, _) = cluster.routers, cluster.decodes, other_norm
    decode.flags["model"] = folder
    decode.restart()
    decode.flags["model"] = tiny_model()
    wait_until(lambda: all(w["ready"] for w in router.get("/workers")), "the new worker to serve")
    assert all("paired: checkpoint is" in w["problem"] for w in router.get("/workers"))
    assert_serves(cluster, folder)
    assert not decode.stats()["handoffs"]
