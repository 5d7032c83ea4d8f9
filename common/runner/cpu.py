"""Computes steps on the CPU."""

import os
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from common.kernels.cpu import CpuAttention, sample
from common.models.model import Model
from common.runner.runner import Outcome, PoolPlan, copy_pages, keys_of
from common.runner.scores import collect_draws, collect_prompts, score_draws, score_prompts
from common.sampling.logits import steer
from common.scheduler.batch import Limits, Progress, Result, Step
from common.spec_decode.drafter import Drafter

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
DEFAULT_POOL_SHARE = 0.25
"""Of the worker's share of memory. The rest is for weights, activations and other programs."""


class CpuRunner:
    def __init__(self, model: Model, limits: Limits, plan: PoolPlan) -> None:
        self.model, self._limits = model, limits
        spare = (
            _memory_bytes() * plan.memory_fraction * (1 if plan.kv_tokens else DEFAULT_POOL_SHARE)
        )
        pages = plan.pages(model, limits, int(spare), "lower --kv-tokens")
        self.cache = plan.allocate(model, limits, pages)
        self._drawn: list[int] = []
        self._drafter = Drafter(plan.head, model, limits) if plan.head else None

    def enter_thread(self) -> None:
        """Any thread can compute."""

    def launch(self, step: Step, expect: Callable[[Outcome], None]) -> None:
        def cached(layers: int) -> None:
            if drafter:
                drafter.tap(embedded, layers - 1)
            if layers in step.bands:
                expect(lambda: Progress(layers))

        if (drafter := self._drafter) and step.guesses:
            drafter.guess(step, partial(CpuAttention, self.cache))
        # A bad draw is negative, and its step is discarded.
        tokens = [token if token >= 0 else max(0, self._drawn[~token]) for token in step.tokens]
        ends = list(accumulate(step.counts))
        keep = torch.tensor([ends[row] - 1 for row in step.draws], dtype=torch.long)
        copy_pages(step, self.cache)
        model, attend = self.model, CpuAttention(self.cache, step)
        embedded = model.embedding[tokens]
        whole = step.scored or drafter
        hidden = model.forward(embedded, attend, None if whole else keep, cached)
        prompts = score_prompts(step, hidden, model.logits, self._limits.max_rows)
        logits = model.logits(hidden[keep] if whole else hidden)
        steered, failures = steer(logits, step, lambda: self._drawn)
        drawn = torch.tensor(sample(steered, step.samplings, keys_of(step)))
        if step.draws:
            model.ranks.share(drawn)
        self._drawn = drawn.tolist()
        if drafter:
            drafter.follow(step, hidden, drawn, attend)
        logprobs = collect_draws(step, score_draws(step, logits, drawn))
        result = Result(self._drawn, logprobs, collect_prompts(step, prompts), failures)
        expect(lambda: result)


def _memory_bytes() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return installed if limit == "max" else min(installed, int(limit))
