"""Whole clusters on one GPU, with graphs and overlap as in production."""

import random

import pytest
import torch

from tests.gpu.accuracy import measure
from tests.support.cluster import Cluster
from tests.support.models import tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "transport"), [("qwen3", "ipc"), ("qwen2", "tcp"), ("llama3-rope", "ipc")]
)
def test_logprobs_match_transformers_while_pages_are_reused(name, transport):
    flags = {"kv_tokens": 8192, "chunk_tokens": 1024}
    with Cluster(tiny_model(name), device="cuda", transport=transport, **flags) as cluster:
        cluster.add_decode(reserved_decode_tokens=0)
        cluster.start()
        sample = random.Random(0)
        lengths = [1, 63, 64, 65, 1024, 1025, 2500, *(sample.randrange(2, 600) for _ in range(120))]
        prompts = [cluster.reference.random_prompt(n, seed) for seed, n in enumerate(lengths)]
        outputs = cluster.client.complete_all(prompts[:4], 100, at_once=1, logprobs=0)
        outputs += cluster.client.complete_all(prompts[4:], 100, at_once=96, logprobs=0)

        assert [len(output.tokens) for output in outputs] == [100] * len(prompts)
        errors = measure(cluster.model, prompts, outputs)
        print(name, transport, errors, cluster.decodes[0].stats())
        errors.assert_within(1.5)
        assert cluster.total("decode", "handoffs") == len(prompts)
        cluster.assert_clean()


def test_a_new_prefill_worker_gets_the_memory_of_one_killed_over_ipc():
    token_bytes = 3 * 2 * 2 * 128 * 2
    most_of_the_card = int(0.55 * torch.cuda.mem_get_info()[1]) // token_bytes
    with Cluster(tiny_model("qwen3"), device="cuda", transport="ipc") as cluster:
        prefill = cluster.add_prefill(kv_tokens=most_of_the_card)
        cluster.start()
        prompt = cluster.reference.random_prompt(300, 0)
        before = cluster.client.complete(prompt, 8).tokens

        prefill.restart()
        cluster.wait_ready()
        assert cluster.client.complete_anew(prompt, 8).tokens == before
        assert cluster.total("prefill", "prefill_tokens") == len(prompt)
        assert cluster.total("decode", "handoffs") == 2


def test_logprobs_match_transformers_from_both_tiers_of_the_cache():
    flags = {"kv_tokens": 4096, "host_cache_gb": 0.2}
    with Cluster(tiny_model("qwen3"), device="cuda", transport="ipc", **flags).start() as cluster:
        prompts = [cluster.reference.random_prompt(500, seed) for seed in range(24)]
        outputs = cluster.client.complete_all(prompts, 40, logprobs=0)
        for added in 20, 700:  # Computed by decode, and by prefill.
            more = cluster.reference.random_prompt(added, 0)
            prompts = [p + o.tokens + more for p, o in zip(prompts, outputs, strict=True)]
            outputs = cluster.client.complete_all(prompts, 40, logprobs=0)
            measure(cluster.model, prompts, outputs).assert_within(1.5)
            assert min(output.cached for output in outputs) >= 448

        assert all(worker.stats()["host_hit_tokens"] for worker in cluster.workers)
        cluster.assert_clean()
