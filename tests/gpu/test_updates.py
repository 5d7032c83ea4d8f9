"""Weights that are written in place must reach the captured graphs."""

import pytest

from tests.e2e.weight_update.trainer import post, tensors_of, upload
from tests.gpu.accuracy import measure
from tests.support.cluster import Cluster
from tests.support.models import tiny_model

pytestmark = pytest.mark.gpu


def test_logprobs_match_transformers_under_each_version():
    folders = [tiny_model("qwen3", seed) for seed in range(3)]
    with Cluster(folders[0], device="cuda", transport="ipc", host_cache_gb=0.1).start() as cluster:
        [router], lengths = cluster.routers, (1, 65, 300, 1500)
        prompts = [cluster.reference.random_prompt(length, 0) for length in lengths]

        def assert_serves(folder):
            handoffs = cluster.total("decode", "handoffs")
            outputs = cluster.client.complete_all(prompts, 100, logprobs=0)
            measure(folder, prompts, outputs).assert_within(1.5)
            assert not any(output.cached for output in outputs)
            assert cluster.total("decode", "handoffs") == handoffs + len(prompts)

        assert_serves(folders[0])
        post(router, "/update_weights_from_disk", model_path=str(folders[1]), weight_version="1")
        assert_serves(folders[1])
        upload(router, tensors_of(folders[2]))
        assert_serves(folders[2])
        cluster.assert_clean()
