"""What a started GPU runner promises: no compiling and no waiting while it launches steps."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from common.runner.load import load
from common.sampling.state import LogitsState
from common.settings import WorkerSettings
from common.step import Draft, LayersDone, ScoredChunk, Step
from common.wire.messages import Sampling
from tests.gpu.accuracy import in_fp8_blocks
from tests.support import drafts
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


def random_step(rng, cache):
    decodes = rng.choice([0, 1, 2, 17, 40, 100, 200])
    chunks = [rng.randrange(1, rng.choice([5, 300, 2500])) for _ in range(rng.randrange(4))]
    step, sampling = Step(decodes=decodes), rng.choice(SAMPLINGS)
    for row, count in enumerate([1] * decodes + chunks or [1]):
        start = rng.choice([0, rng.randrange(3000)])
        step.tokens += [5] * count
        step.starts.append(start)
        step.counts.append(count)
        step.page_starts.append(len(step.pages))
        step.pages += [rng.randrange(64) for _ in range(-(-(start + count) // cache.page_size))]
        if row < decodes or rng.random() < 0.7:
            step.samples.append(row)
            step.samplings.append(sampling)
            if sampling.processes_logits:
                step.logits_states[len(step.samples) - 1] = LogitsState(
                    sampling, [5] * (start + count), []
                )
        if row >= decodes and rng.random() < 0.2:
            step.scored[row] = ScoredChunk([5] * count, 2)
    step.copies = [(1, 2)] * rng.randrange(2)
    step.improvise_groups(cache.window_width)
    return step


def launch_random_steps(monkeypatch, folder):
    import triton

    rng, compiled = random.Random(0), []
    settings = WorkerSettings(str(folder), kv_tokens=4096)
    runner = load(settings, folder, torch.device("cuda", 0)).runner
    runner.cache.memory.zero_()
    hook = lambda **call: compiled.append(call["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
    for _ in range(150):
        step, outcomes = random_step(rng, runner.cache), []
        torch.cuda.set_sync_debug_mode("error")
        try:
            runner.launch(step, outcomes.append)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        tokens = outcomes[-1]().tokens
        assert len(tokens) == len(step.samples) and all(token >= 0 for token in tokens)
    return compiled


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3-moe-fp8", "deepseek-v3-fp8", "gpt-oss", "deepseek-v32", "qwen3.5-moe"]
)
def test_no_step_compiles_or_waits_for_the_device(monkeypatch, tmp_path, name):
    folder = tiny_model(name.removesuffix("-fp8"))
    if name.endswith("-fp8"):
        folder, _ = in_fp8_blocks(folder, tmp_path)
    # On a thread of its own, since the runner changes its thread's stream.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(launch_random_steps, monkeypatch, folder).result() == []


def long_step(rng, cache, start, lengths):
    """Decode rows and two chunks, on pages of their own."""
    step = Step(decodes=5, layer_groups=(1,))
    for row, count in enumerate([1] * 5 + [rng.randrange(*lengths) for _ in range(2)]):
        step.tokens += rng.choices(range(100), k=count)
        step.starts.append(start)
        step.counts.append(count)
        step.page_starts.append(first := len(step.pages))
        step.pages += range(first, first - (-(start + count) // cache.page_size))
        step.samples.append(row)
        step.samplings.append(Sampling())
    step.improvise_groups(cache.window_width)
    return step


def compare_long_steps(folder, lengths):
    settings = WorkerSettings(str(folder), kv_tokens=16384, chunk_tokens=4096)
    rng, runner = random.Random(0), load(settings, folder, torch.device("cuda", 0)).runner
    for start in 0, 70, 0:
        step, states = long_step(rng, runner.cache, start, lengths), []
        for mode in nullcontext(), runner.without_graphs():
            runner.cache.pool.normal_(generator=torch.Generator("cuda").manual_seed(0))
            outcomes, step.scored = [], {6: ScoredChunk([5] * step.counts[6], 0)}
            with mode, patch.object(runner.model, "forward", wraps=runner.model.forward) as eager:
                runner.launch(step, outcomes.append)
            assert eager.call_count == len(states)
            assert [outcome() for outcome in outcomes][:-1] == [LayersDone(1)]
            states.append(runner._hidden[: len(step.tokens)].float())
        errors = (states[0] - states[1]).norm(dim=1) / states[1].norm(dim=1)
        # Padding can change a kernel, and a near tie between two experts then changes a token.
        assert (errors < 0.02).float().mean() > 0.98 and errors[:5].median() < 0.02


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "deepseek-v3"])
def test_a_long_step_with_experts_is_replayed_and_gives_the_same(name):
    lengths = (300, 1000) if name == "deepseek-v3" else (1100, 1900)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(compare_long_steps, tiny_model(name), lengths).result()


def guessing_step(depths, page_size):
    """Each sequence has four pages, and its drafts cross into the last."""
    places = [(row, 0) for row in range(len(depths))]
    step = Step()
    for row, depth in enumerate(depths):
        step.drafts.append(Draft(row, len(places), depth, after_sample=len(depths) - 1 - row))
        places += [(row, ahead + 1) for ahead in range(depth)]
    for row, ahead in places:
        step.tokens.append(row + 1)
        step.starts.append(3 * page_size - 1 + ahead)
        step.page_starts.append(len(step.pages))
        step.pages += range(4 * row, 4 * row + step.starts[-1] // page_size + 1)
    step.decodes = rows = len(places)
    step.counts, step.samples, step.samplings = [1] * rows, [*range(rows)], [Sampling()] * rows
    return step


def guess_both_ways(draft):
    settings = WorkerSettings(str(draft.model), kv_tokens=4096, max_running_requests=64)
    flags = {name: str(value) for name, value in draft.flags.items() if name != "draft_tokens"}
    runner = load(replace(settings, **flags), draft.model, torch.device("cuda", 0)).runner
    size, graphs, drafted = runner.cache.page_size, runner._draft_graphs, []
    assert graphs
    for runner._draft_graphs in graphs, []:
        runner.cache.pool.normal_(generator=torch.Generator("cuda").manual_seed(0))
        drafted.append([])
        for depths in [4], [1, 3, 2], [2, 5, 1, 1, 4, 3, 5, 2, 2, 1, 3]:
            plain = guessing_step([0] * len(depths), size)
            plain.drafts = []
            for step in plain, guessing_step(depths, size):
                outcomes = []
                runner.launch(step, outcomes.append)
                outcomes[-1]()
            drafted[-1] += step.tokens[len(depths) :]
    return drafted


@pytest.mark.parametrize("head", [drafts.Eagle, drafts.Mtp])
def test_a_head_drafts_the_same_in_graphs_as_without(head, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        in_graphs, without = thread.submit(guess_both_ways, head(tmp_path)).result()
    # Padding can change an expert's kernel, and one near tie then changes the drafts after it.
    assert sum(a != b for a, b in zip(in_graphs, without, strict=True)) <= 5
    assert len(set(without)) > 10
