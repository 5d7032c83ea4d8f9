"""Linting, installing and upgrading, against a real API server."""

import base64

import pytest

from common.wire.secret import MIN_LENGTH
from tests.chart.apiserver import running_apiserver
from tests.chart.helm import EXAMPLES, REPOSITORY, helm, options, render


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_apiserver(tmp_path_factory.mktemp("apiserver")) as running:
        yield running


def install(server, namespace, example=None, **values):
    arguments = ["baton", *options(example), f"--namespace={namespace}"]
    server.helm("upgrade", "--install", *arguments, values=values)


def deployments(server, namespace):
    return server.get(f"/apis/apps/v1/namespaces/{namespace}/deployments")["items"]


def secret(server, namespace):
    data = server.get(f"/api/v1/namespaces/{namespace}/secrets/baton")["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_lints_installs_and_upgrades(server, example):
    assert "0 chart(s) failed" in helm("lint", "--strict", *options(example))
    server.add_namespace(example, "privileged" if "rdma" in example else "restricted")
    install(server, example, example)
    first = secret(server, example)

    install(server, example, example, image={"tag": "next"}, revision="second")

    assert secret(server, example) == first
    assert len({value for value in first.values() if len(value) >= MIN_LENGTH}) == 2
    templates = [each["spec"]["template"] for each in deployments(server, example)]
    assert len(templates) >= 3
    for template in templates:
        [container] = template["spec"]["containers"]
        assert container["image"].startswith(f"{REPOSITORY}:next-")
        assert ("--revision=second" in container["args"]) == (container["name"] != "router")
    # Only a pod is checked against the namespace's security level.
    for pod in [*templates, render(example).one("Pod")]:
        body = {"metadata": {"name": "trial"}, "spec": pod["spec"]}
        server.create(f"/api/v1/namespaces/{example}/pods", body, dryRun="All")


def test_upgrades_restart_nothing_and_keep_the_size_that_an_autoscaler_chose(server):
    def decode():
        return server.get(path)["spec"]["replicas"]

    path = "/apis/apps/v1/namespaces/scaled/deployments/baton-decode"
    scaling = {
        "decode": {"autoscaling": {"enabled": True, "maxReplicas": 9}},
        "autoscaler": {"prometheusUrl": "http://prometheus:9090"},
        "monitoring": {"serviceMonitor": {"enabled": True}},
    }
    server.add_namespace("scaled")
    install(server, "scaled", decode={"replicas": 3})
    before = [each["spec"]["template"] for each in deployments(server, "scaled")]

    install(server, "scaled", **scaling)
    assert decode() == 3
    scale = server.get(f"{path}/scale") | {"spec": {"replicas": 7}}
    server.http.put(f"{path}/scale", json=scale).raise_for_status()
    install(server, "scaled", **scaling)

    assert decode() == 7
    assert [each["spec"]["template"] for each in deployments(server, "scaled")] == before


WARNINGS = {
    "tcp": "KV pages move over TCP",
    "policy": "There is no NetworkPolicy",
    "host": "does not cover the host's network",
    "attachment": "does not cover the interfaces of rdma.networks",
    "fabric": "RDMA traffic bypasses",
    "memlock": "IPC_LOCK has no effect",
    "gap": "stop every decode worker at once",
}


@pytest.mark.parametrize(
    ("example", "values", "expected"),
    [
        (None, {}, {"tcp", "gap"}),
        (None, {"prefill": {"replicas": 0}, "decode": {"maxSurge": 1, "maxUnavailable": 0}}, set()),
        ("cpu", {"networkPolicy": {"enabled": False}}, {"policy"}),
        ("rdma", {"rdma": {"runAsRoot": False}}, {"fabric", "memlock"}),
        ("rdma-host-network", {"decode": {"replicas": 6}}, {"host", "fabric", "gap"}),
        ("rdma-sriov", {}, {"attachment", "fabric"}),
    ],
)
def test_the_notes_warn(server, example, values, expected):
    output = server.helm("install", "baton", *options(example), "--dry-run=client", values=values)
    text = " ".join(output.partition("\nNOTES:\n")[2].split())
    assert "Baton serves" in text
    assert {name for name, words in WARNINGS.items() if words in text} == expected
