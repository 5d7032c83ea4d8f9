"""A web page can neither command nor read a fleet that has no secret and no keys."""

import pytest

from common.wire.secret import SECRET_VARIABLE
from tests.support.cluster import Cluster
from tests.support.models import tiny_model

CROSS_SITE = [{"Origin": "https://example.com"}, {"Sec-Fetch-Site": "cross-site"}]
REBOUND = [{"Host": name} for name in ("example.com:8200", "127.0.0.1.example.com", "[")]
COMMANDS = ["/drain", "/resume", "/flush_cache", "/role?to=prefill", "/profile"]


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(tiny_model())
    del cluster.env[SECRET_VARIABLE]
    with cluster.start(prefill=0):
        yield cluster


@pytest.mark.parametrize("headers", CROSS_SITE + REBOUND, ids=str)
def test_a_worker_refuses(cluster, headers):
    [worker] = cluster.decodes
    answers = [worker.http.post(path, headers=headers) for path in COMMANDS]
    answers += [worker.http.get(path, headers=headers) for path in ("/info", "/model", "/stats")]

    assert {(a.status_code, "a web page" in a.text) for a in answers} == {(403, True)}
    assert worker.http.get("/ready", headers=headers).status_code == 200


@pytest.mark.parametrize("headers", REBOUND, ids=str)
def test_a_routers_admin_routes_refuse_a_foreign_name(cluster, headers):
    [router], [worker] = cluster.routers, cluster.decodes
    for path in "/workers", "/flush_cache", "/get_weight_version":
        assert router.http.get(path, headers=headers).status_code == 403
    assert router.http.post(f"/workers/{worker.address}/drain", headers=headers).status_code == 403


@pytest.mark.parametrize("name", ["localhost:1", "LOCALHOST", "127.0.0.1:1", "[::1]:1"])
def test_programs_are_served(cluster, name):
    assert cluster.decodes[0].http.post("/resume", headers={"Host": name}).status_code == 200
    assert cluster.routers[0].http.get("/workers", headers={"Host": name}).status_code == 200
