"""Penalties, grammars, processors, choices and prompt scores on the GPU, with steps overlapping."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.gpu.accuracy import measure
from tests.support import processors
from tests.support.client import MODEL_NAME, Output
from tests.support.cluster import Cluster
from tests.support.logits_processing import shortfalls
from tests.support.models import tiny_model

pytestmark = pytest.mark.gpu

ROUNDING = 0.5
"""bfloat16 moves this model's logits by up to 0.2, and a repetition penalty scales that."""


@pytest.fixture(scope="module")
def cluster():
    flags = {"kv_tokens": 16384, "chunk_tokens": 1024, "logits_processor": processors.FLAGS}
    with Cluster(tiny_model("qwen3"), device="cuda", transport="ipc", **flags).start() as cluster:
        yield cluster


def create(cluster, prompt, max_tokens, **fields):
    body = {"ignore_eos": True, "return_token_ids": True} | fields
    return cluster.client.openai.completions.create(
        model=MODEL_NAME, prompt=prompt, max_tokens=max_tokens, extra_body=body
    )


def test_penalties_grammars_and_processors_in_one_batch(cluster):
    penalties = [
        {},
        {"repetition_penalty": 1.6},
        {"presence_penalty": -1.5, "frequency_penalty": 0.6},
        {"logit_bias": {"50": 6, "51": 5.5}, "frequency_penalty": 2},
    ] * 4
    pattern = r"([a-h]{2,5},){20}"
    grammars = [{"regex": pattern, "temperature": 1, "top_p": 0.9, "min_p": 0.01}] * 8
    requests = [*penalties, *grammars, {"logits_processors": ["count_up"]}]
    prompts = [[*cluster.reference.random_prompt(90, seed), 30] for seed in range(len(requests))]
    with ThreadPoolExecutor(len(requests)) as pool:
        outputs = list(
            pool.map(lambda p, f: cluster.client.complete(p, 150, **f), prompts, requests)
        )

    model = AutoModelForCausalLM.from_pretrained(cluster.model, dtype=torch.float32).cuda()
    for prompt, fields, output in zip(prompts, penalties, outputs, strict=False):
        assert shortfalls(model, prompt, output.tokens, fields).max() < ROUNDING
        assert (shortfalls(model, prompt, output.tokens, {}).max() > ROUNDING) == bool(fields)
    assert all(re.fullmatch(pattern, output.text) for output in outputs[len(penalties) : -1])
    assert outputs[-1].tokens == list(range(31, 181))


def test_choices_read_the_pages_that_they_share(cluster):
    prompts = [cluster.reference.random_prompt(length, 1) for length in (1, 63, 64, 65, 700)]
    before = cluster.total("decode", "handoffs")
    choices = create(cluster, prompts, 80, n=6, temperature=1e-4, logprobs=0).choices

    outputs = [Output(c.token_ids, logprobs=c.logprobs.token_logprobs) for c in choices]
    measure(cluster.model, [prompts[c.index // 6] for c in choices], outputs).assert_within(1.5)
    assert cluster.total("decode", "handoffs") - before == len(prompts)
    assert cluster.total("decode", "prefill_tokens") == 0


@pytest.mark.parametrize("length", [300, 2500])
def test_prompt_logprobs_match_transformers(cluster, length):
    prompt = cluster.reference.random_prompt(length, 2)
    [choice] = create(cluster, prompt, 0, echo=True, logprobs=1).choices

    output = Output(prompt[1:], logprobs=choice.logprobs.token_logprobs[1:])
    errors = measure(cluster.model, [prompt[:1]], [output])
    assert errors.ours.mean() < 1.5 * errors.bfloat16.mean()
    assert errors.ours.max() < 2.25 * errors.bfloat16.max()
