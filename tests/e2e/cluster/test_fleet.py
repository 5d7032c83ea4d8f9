"""Several workers and routers, started one after another."""

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model

# Kubernetes sets such variables in every pod for a Service that is named `baton`.
INJECTED = {"BATON_PORT": "tcp://127.0.0.1:8000", "BATON_SERVICE_HOST": "127.0.0.1"}


@pytest.fixture(scope="module")
def fleet():
    """1P2D. The first router has them all, and the second has one decode worker alone."""
    with Cluster(tiny_model(), env=INJECTED, kv_tokens=1 << 17) as cluster:
        cluster.add_prefill()
        decodes = [cluster.add_decode(), cluster.add_decode()]
        cluster.add_router()
        cluster.add_router(decodes[:1])
        yield cluster.start()


def test_variables_that_kubernetes_injects_change_nothing(fleet):
    assert all(node.env.items() >= INJECTED.items() for node in fleet.nodes)
    fleet.client.assert_right(fleet.reference.cases([30], 4))


def test_long_streams_opened_one_by_one_spread_evenly(fleet):
    prompts = [fleet.reference.random_prompt(10, seed) for seed in range(20)]

    streams = [fleet.client.stream(prompt, 30_000).read(2) for prompt in prompts]

    active = [node.stats()["requests_active"] for node in fleet.decodes]
    for stream in streams:
        stream.close()
    assert sum(active) == 20
    assert all(9 <= count <= 11 for count in active)
    fleet.wait_idle()


def test_a_decode_worker_alone_prefills_for_itself(fleet):
    cases = fleet.reference.cases([1, 16, 100, 700], 8)
    before = fleet.decodes[0].stats()

    fleet.routers[1].client.assert_right(cases)

    after = fleet.decodes[0].stats()
    assert after["prefill_tokens"] - before["prefill_tokens"] == 817
    assert after["kv_bytes_received"] == before["kv_bytes_received"]


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.8}, {"top_k": 20}], ids=str)
def test_a_seed_gives_the_same_tokens_wherever_it_runs(fleet, filters):
    split, colocated = (router.client for router in fleet.routers)
    prompt = fleet.reference.random_prompt(25, seed=0)
    sampling = {"temperature": 1.0, **filters}

    first = split.complete(prompt, 32, seed=7, **sampling).tokens
    again = split.complete_all([prompt] * 4, 32, seed=7, stream=True, **sampling)

    assert [output.tokens for output in again] == [first] * 4
    assert colocated.complete(prompt, 32, seed=7, **sampling).tokens == first
    assert split.complete(prompt, 32, seed=8, **sampling).tokens != first
    assert fleet.reference.greedy([prompt], 32) != [first]


def test_requests_without_a_seed_differ(fleet):
    outputs = fleet.client.complete_all([[30, 40, 50]] * 4, 32, temperature=1.0)

    assert len({tuple(output.tokens) for output in outputs}) == 4


@pytest.mark.parametrize(
    "order", [("router", "decode", "prefill"), ("prefill", "decode", "router")], ids="-".join
)
def test_processes_may_start_in_any_order(order):
    with Cluster(tiny_model()) as cluster:
        cases = cluster.reference.cases([40], 6)
        nodes = [cluster.add_prefill(), cluster.add_decode(), cluster.add_router()]
        for node in sorted(nodes, key=lambda node: order.index(node.role)):
            node.start()
            if node.role == order[0] == "router":
                wait_until(lambda node=node: node.status("/health") == 200, "the router", 120)
                assert node.status("/ready") == 503
            else:
                node.wait_ready()

        cluster.wait_ready().client.assert_right(cases)

        assert cluster.total("decode", "prefill_tokens") == 0
