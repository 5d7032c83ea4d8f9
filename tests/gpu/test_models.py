"""Each kind of architecture through a hand-off on the GPU, by each attention back end."""

import random

import pytest

from tests.gpu.accuracy import measure
from tests.support.cluster import Cluster
from tests.support.models import tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qwen3-moe", "auto"),
        ("mixtral", "triton"),
        ("deepseek-v2", "auto"),
        ("deepseek-v3", "auto"),
        ("mistral-window", "auto"),
        ("gemma3", "auto"),
        ("granite", "auto"),
        ("llama", "torch"),
    ],
)
def test_logprobs_match_transformers(name, backend):
    flags = {"kv_tokens": 32768, "chunk_tokens": 1024, "max_running_requests": 64}
    flags |= {"device": "cuda", "transport": "ipc", "attention_backend": backend}
    with Cluster(tiny_model(name), **flags).start() as cluster:
        draw = random.Random(0)
        lengths = [1, 64, 1025, 2500, *(draw.randrange(2, 600) for _ in range(48))]
        prompts = [cluster.reference.random_prompt(n, seed) for seed, n in enumerate(lengths)]
        outputs = cluster.client.complete_all(prompts[:4], 50, at_once=1, logprobs=0)
        outputs += cluster.client.complete_all(prompts[4:], 50, logprobs=0)
        prompts.append(prompts[3] + outputs[3].tokens)
        outputs.append(cluster.client.complete(prompts[-1], 50, logprobs=0))

        errors = measure(cluster.model, prompts, outputs)
        print(name, backend, errors)
        errors.assert_within(1.5)
        assert outputs[-1].cached > 2400
        cluster.assert_clean()
