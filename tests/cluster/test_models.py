"""Every architecture gives the tokens of transformers, through three processes."""

import pytest

from tests.support.cluster import Cluster
from tests.support.models import ARCHITECTURES, smollm2, tiny_model
from tests.support.reference import Reference


def assert_right_alone_and_32_at_once(cluster, lengths, max_tokens):
    alone, *together = cluster.reference.cases(lengths, max_tokens)
    assert len(together) == 32
    for cases in ([alone], together):
        received = cluster.total("decode", "kv_bytes_received")
        cluster.client.assert_right(cases)
        assert cluster.total("decode", "kv_bytes_received") > received

    cluster.wait_idle()
    assert cluster.total("prefill", "prefill_tokens") == sum(lengths)
    assert cluster.total("decode", "prefill_tokens") == 0
    assert cluster.total("decode", "retractions") == 0


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tiny_model_equals_transformers(name):
    with Cluster(tiny_model(name), kv_tokens=8192, chunk_tokens=100).start() as cluster:
        assert_right_alone_and_32_at_once(cluster, [300, *range(2, 226, 7)], max_tokens=24)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tiny_model_would_show_a_wrong_cache(name):
    reference = Reference(tiny_model(name))
    prompt = reference.random_prompt(48, seed=0)
    one_token_changed = [*prompt[:20], 3, *prompt[21:]]
    two_pages_swapped = prompt[16:32] + prompt[:16] + prompt[32:]

    outputs = reference.greedy([prompt, one_token_changed, two_pages_swapped], 24)

    assert len(set(map(tuple, outputs))) == 3
    assert len(set(outputs[0])) > 12


@pytest.fixture(scope="module")
def real():
    with Cluster(smollm2()).start() as cluster:
        yield cluster


def test_smollm2_equals_transformers(real):
    assert_right_alone_and_32_at_once(real, [70, *range(2, 34)], max_tokens=10)


def test_smollm2_answers_a_chat(real):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = real.reference.chat_prompt(messages)
    [expected] = real.reference.greedy([prompt], 16)
    expected = expected[: expected.index(2)]  # 2 is its end token

    chat = real.client.openai.chat.completions.create
    request = {"model": real.client.model, "messages": messages, "temperature": 0}
    whole = chat(**request, max_tokens=16)
    chunks = [chunk.choices[0] for chunk in chat(**request, max_tokens=16, stream=True)]

    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].message.content == real.reference.text(expected)
    assert "".join(chunk.delta.content or "" for chunk in chunks) == real.reference.text(expected)
    assert whole.choices[0].finish_reason == chunks[-1].finish_reason == "stop"
    assert whole.usage.prompt_tokens == len(prompt)
