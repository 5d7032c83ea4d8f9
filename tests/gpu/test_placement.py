"""Each role takes over the other's work, which routers allow only on separate GPUs."""

import pytest

from tests.gpu.accuracy import measure
from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model

pytestmark = pytest.mark.gpu

ROUTES = "handoff", "local_prompt", "prefill_decodes"


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_logprobs_match_transformers_on_every_route(name):
    flags = {"device": "cuda", "transport": "ipc", "kv_tokens": 65_536, "itl_target_ms": 1000}
    with Cluster(tiny_model(name), **flags) as cluster:
        cluster.add_decode(max_running_requests=4).module = "tests.gpu.elsewhere"
        (router,) = cluster.start(local_prefill_tokens=100).routers
        prompts, outputs = [], []

        def untaken():
            return [r for r in ROUTES if not router.metric("baton_router_attempts_total", route=r)]

        def takes_every_route():
            """One at a time leave the decode worker slack, and many at once fill it."""
            for lengths, at_once in ([700, 20], 1), ([30, 60, 90, 700] * 4, 16):
                more = [
                    cluster.reference.random_prompt(length, seed)
                    for seed, length in enumerate(lengths, len(prompts))
                ]
                outputs.extend(cluster.client.complete_all(more, 160, at_once=at_once, logprobs=0))
                prompts.extend(more)
            return not untaken()

        wait_until(takes_every_route, lambda: f"requests to take {untaken()}", 60)

        assert [len(output.tokens) for output in outputs] == [160] * len(prompts)
        measure(cluster.model, prompts, outputs).assert_within(1.5)
        cluster.wait_idle()
