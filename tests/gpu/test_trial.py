"""Weights that are tried and refused must leave the captured graphs with the old ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.e2e.weight_update.trainer import tensors_of, upload
from tests.gpu.accuracy import measure
from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model

pytestmark = pytest.mark.gpu


def test_streams_go_on_through_a_trial_on_their_own_worker():
    folder, new = tiny_model("qwen3"), tensors_of(tiny_model("qwen3", 1))
    bad = new | {name: torch.full_like(t, 3e38) for name, t in new.items() if "norm" in name}
    with Cluster(folder, device="cuda").start(prefill=0) as cluster, ThreadPoolExecutor() as pool:
        prompts = [cluster.reference.random_prompt(length, 0) for length in (1, 65, 300)]
        streams = pool.submit(cluster.client.complete_all, prompts, 1500, logprobs=0)
        wait_until(lambda: cluster.total("decode", "requests_active") or streams.done(), "streams")
        assert "not numbers" in upload(cluster.routers[0], bad, 400)["message"]
        measure(folder, prompts, streams.result()).assert_within(1.5)
        outputs = cluster.client.complete_all(prompts, 100, logprobs=0)
        measure(folder, prompts, outputs).assert_within(1.5)
        cluster.assert_clean()
