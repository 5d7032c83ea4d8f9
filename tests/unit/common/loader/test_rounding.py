"""What --quantization costs on SmolLM2's real weights. `pytest -s` prints the figures."""

import pytest
import torch

from tests.support.checkpoints import logprobs, start
from tests.support.models import smollm2
from tests.support.reference import Reference

TASKS = "Explain {} to a child.", "Write a short story about {}."
TOPICS = "tides", "bread", "volcanoes", "chess"
TOKENS = 64


@pytest.fixture(scope="module")
def answers():
    """Prompts, with transformers' greedy answers in float32 and the logprobs behind those."""
    reference = Reference(smollm2())
    questions = [task.format(topic) for task in TASKS for topic in TOPICS]
    prompts = [reference.chat_prompt([{"role": "user", "content": text}]) for text in questions]
    pairs = list(zip(prompts, reference.greedy(prompts, TOKENS), strict=True))
    return pairs, torch.cat([reference.logprobs(*pair) for pair in pairs])


@pytest.mark.parametrize(("rounding", "most"), [("fp8", 0.02), ("int4", 0.4)])
def test_rounded_weights_stay_close_to_the_real_ones(answers, rounding, most):
    (pairs, exact), loaded = answers, start(smollm2(), quantization=rounding)
    ours = torch.cat([logprobs(loaded, prompt + answer[:-1])[-TOKENS:] for prompt, answer in pairs])

    best = exact.argmax(1, keepdim=True)
    error = (ours - exact).gather(1, best).abs().mean()
    divergence = (exact.exp() * (exact - ours)).sum(1).mean()
    same = (ours.argmax(1, keepdim=True) == best).float().mean()
    print(f"\n{rounding}: logprob error {error:.3f}, KL {divergence:.4f}, same token {same:.1%}")
    assert 1e-4 < divergence < most
