"""Each kind of architecture through a hand-off on the GPU, by each attention back end."""

import random

import pytest

from tests.gpu.accuracy import in_fp8_blocks, measure
from tests.support.cluster import Cluster
from tests.support.conditioning import well_conditioned
from tests.support.models import tiny_model
from tests.support.published_models import PUBLISHED, published_model
from tests.support.reference import Reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qwen3-moe", "auto"),
        ("mixtral", "triton"),
        ("deepseek-v2", "auto"),
        ("deepseek-v3", "auto"),
        ("deepseek-v32", "auto"),
        ("mistral-window", "auto"),
        ("gemma3", "auto"),
        ("granite", "auto"),
        ("llama", "torch"),
        ("qwen3-fp8", "auto"),
        ("qwen3-moe-fp8", "auto"),
        ("deepseek-v3-fp8", "auto"),
    ],
)
def test_logprobs_match_transformers(name, backend, tmp_path):
    folder = meant = well_conditioned(tiny_model(name.removesuffix("-fp8")), tmp_path / "source")
    if name.endswith("-fp8"):
        folder, meant = in_fp8_blocks(folder, tmp_path)
    assert_accurate(name, folder, meant, backend)


@pytest.mark.parametrize(
    "name", [n for n in PUBLISHED if n not in ("kimi-k2-fp8", "mistral-small-3")]
)
def test_logprobs_match_transformers_in_the_published_format(name, tmp_path):
    """The two that are left out run the kernels of deepseek-v3-fp8 and mistral-window above."""
    assert_accurate(name, *published_model(name, tmp_path, for_bfloat16=True))


def assert_accurate(name, folder, meant, backend="auto"):
    # Long chunks then run outside graphs or in graphs of several pieces, and the others in one.
    flags = {"kv_tokens": 32768, "chunk_tokens": 2200, "max_running_requests": 64}
    flags |= {"device": "cuda", "transport": "ipc", "attention_backend": backend}
    with Cluster(folder, **flags).start() as cluster:
        sample = random.Random(0)
        lengths = [1, 64, 1025, 2500, *(sample.randrange(2, 600) for _ in range(48))]
        reference = Reference(meant)
        prompts = [reference.random_prompt(n, seed) for seed, n in enumerate(lengths)]
        outputs = cluster.client.complete_all(prompts[:4], 50, at_once=1, logprobs=0)
        # The next turn comes at once, since 48 recurrent states would push it out of the cache.
        prompts.insert(4, prompts[3] + outputs[3].tokens)
        outputs.append(cluster.client.complete(prompts[4], 50, logprobs=0))
        outputs += cluster.client.complete_all(prompts[5:], 50, logprobs=0)

        errors = measure(meant, prompts, outputs, fp8 := name.endswith("-fp8"))
        print(name, backend, errors)
        errors.assert_within(1.5)
        assert errors.bfloat16.mean() < (0.3 if fp8 else 0.12), "this would hide a wrong kernel"
        assert outputs[4].cached > 2400
        cluster.assert_clean()
