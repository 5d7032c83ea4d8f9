"""SmolLM2's real weights on the GPU. With `pytest -s` this prints what FP8 costs in accuracy."""

import pytest

from tests.gpu.accuracy import measure
from tests.support.client import MODEL_NAME
from tests.support.cluster import Cluster
from tests.support.models import smollm2

pytestmark = pytest.mark.gpu

TASKS = "Explain {} to a child.", "Write a short story about {}.", "List five facts about {}."
TOPICS = "tides", "bread", "volcanoes", "chess", "the Roman Empire", "bees", "sorting", "jazz"

# How many times transformers' own bfloat16 error is allowed. FP8 has 5 bits less, a factor of 32.
FORMATS = {
    "bfloat16": ({}, 1.5),
    "fp8-kv": ({"kv_dtype": "fp8"}, 16),
    "fp8-weights": ({"quantization": "fp8"}, 16),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_chat_is_answered(name):
    flags, factor = FORMATS[name]
    with Cluster(smollm2(), device="cuda", transport="ipc", **flags).start() as cluster:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = cluster.client.openai.chat.completions.create(
            model=MODEL_NAME, messages=question, temperature=0, max_tokens=30
        )
        assert "Paris" in answer.choices[0].message.content

        prompts = [
            cluster.reference.chat_prompt([{"role": "user", "content": task.format(topic)}])
            for task in TASKS
            for topic in TOPICS
        ]
        outputs = cluster.client.complete_all(prompts, 96, logprobs=0)
        errors = measure(cluster.model, prompts, outputs)
        print(name, errors)
        errors.assert_within(factor)
        assert cluster.total("decode", "prefill_tokens") == 0
