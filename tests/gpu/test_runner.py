"""What a started GPU runner promises: no compiling and no waiting while it launches steps."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from common.engine.step import Scored, Step
from common.runners.load import load
from common.steering.guide import Guide
from common.wire.messages import Sampling
from common.worker.settings import WorkerSettings
from tests.support.models import tiny_model

pytestmark = pytest.mark.gpu

SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1, logprobs=2),
    Sampling(temperature=0.5, top_p=0.9),
    Sampling(temperature=0.5, top_k=9),
    Sampling(temperature=0.5, min_p=0.1, repetition_penalty=1.2, min_tokens=3),
    Sampling(logit_bias=((7, 2.0),)),
]


def random_step(draw, page_size):
    decodes = draw.choice([0, 1, 2, 17, 40, 100, 200])
    chunks = [draw.randrange(1, draw.choice([5, 300, 900])) for _ in range(draw.randrange(4))]
    step, sampling = Step(decodes=decodes), draw.choice(SAMPLINGS)
    for row, count in enumerate([1] * decodes + chunks or [1]):
        start = draw.choice([0, draw.randrange(3000)])
        step.tokens += [5] * count
        step.starts.append(start)
        step.counts.append(count)
        step.page_starts.append(len(step.pages))
        step.pages += [draw.randrange(64) for _ in range(-(-(start + count) // page_size))]
        if row < decodes or draw.random() < 0.7:
            step.draws.append(row)
            step.samplings.append(sampling)
            if sampling.steers:
                step.guides[len(step.draws) - 1] = Guide(sampling, [5] * (start + count), [])
        if row >= decodes and draw.random() < 0.2:
            step.scored[row] = Scored([5] * count, 2)
    step.copies = [(1, 2)] * draw.randrange(2)
    return step


def launch_random_steps(monkeypatch):
    import triton

    folder, draw, compiled = tiny_model("qwen3"), random.Random(0), []
    settings = WorkerSettings(str(folder), kv_tokens=4096)
    runner = load(settings, folder, torch.device("cuda", 0)).runner
    runner.cache.pool.zero_()
    hook = lambda **call: compiled.append(call["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
    for _ in range(150):
        step, outcomes = random_step(draw, runner.cache.page_size), []
        torch.cuda.set_sync_debug_mode("error")
        try:
            runner.launch(step, outcomes.append)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        tokens = outcomes[-1]().tokens
        assert len(tokens) == len(step.draws) and all(token >= 0 for token in tokens)
    return compiled


def test_no_step_compiles_or_waits_for_the_device(monkeypatch):
    # On a thread of its own, since the runner changes its thread's stream.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(launch_random_steps, monkeypatch).result() == []
