"""Log-probabilities: of the tokens that a step samples, and of the prompts that it reads."""

from collections.abc import Callable
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from common.sampling.logits import upload
from common.step import Step
from common.wire.messages import MAX_TOP_LOGPROBS, Logprobs

Scores = tuple[Tensor, ...]
"""By position: the logprob of its token, and the likeliest tokens with theirs. Empty if unasked."""


def score_samples(step: Step, logits: Tensor, sampled: Tensor) -> Scores:
    wanted = any(sampling.logprobs is not None for sampling in step.samplings)
    return _score(logits, sampled) if wanted else ()


def score_prompts(
    step: Step, hidden: Tensor, logits_of: Callable[[Tensor], Tensor], at_once: int
) -> Scores:
    """`hidden` has all of the step's tokens. `at_once` bounds the memory for their logits."""
    firsts = [0, *accumulate(step.counts)] if step.scored else []
    pairs = [
        pair
        for row, scored in step.scored.items()
        for pair in enumerate(scored.targets, firsts[row])
    ]
    if not pairs:
        return ()
    places, targets = upload(np.array(pairs, np.int64), hidden.device).unbind(1)
    parts = [
        _score(logits_of(hidden[some]), theirs)
        for some, theirs in zip(places.split(at_once), targets.split(at_once), strict=True)
    ]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def collect_samples(step: Step, scores: Scores) -> dict[int, Logprobs]:
    if not scores:
        return {}
    chosen, top, values = (tensor.tolist() for tensor in scores)
    return {
        sample: Logprobs(chosen[sample], top[sample][:count], values[sample][:count])
        for sample, sampling in enumerate(step.samplings)
        if (count := sampling.logprobs) is not None
    }


def collect_prompts(step: Step, scores: Scores) -> dict[int, list[Logprobs]]:
    positions = zip(*(tensor.tolist() for tensor in scores), strict=True)
    return {
        row: [
            Logprobs(chosen, top[:count], values[:count])
            for chosen, top, values in islice(positions, len(targets))
        ]
        for row, (targets, count) in step.scored.items()
    }


def _score(logits: Tensor, tokens: Tensor) -> Scores:
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    values, top = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
    return logprobs.gather(1, tokens.long().clamp(min=0)[:, None])[:, 0], top, values
