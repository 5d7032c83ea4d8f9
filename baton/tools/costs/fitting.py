"""Fits step costs to the steps that a worker has taken."""

from collections.abc import Sequence
from itertools import combinations
from math import isfinite

import numpy as np
from msgspec.structs import replace

from baton.tools.costs.ranks import RankLoad
from baton.tools.costs.shape import Shape
from baton.tools.costs.step import Costs, Observation, StepCost
from common.distributed.layout import Layout

KNEES = (0.0, *(2 ** (eighth / 8) for eighth in range(113)))
"""Candidates for the batch size, up to 16,384 tokens, at which reading gives way to multiplying."""
COARSE = 8
"""With experts there are two knees, which are first sought among every so many."""
TERMS = 6

Fitted = tuple[float, StepCost]
"""The squared error, and the costs."""


def fit(
    observations: Sequence[Observation],
    *,
    shape: Shape,
    kv_tokens: int,
    device: str,
    source: str,
    tp_size: int = 1,
) -> Costs:
    """The costs with the least squared relative error, none of them negative.

    Each term needs steps that vary it: few and many rows, short and long contexts and prompts.
    """
    _check(observations)
    step = _search(observations, RankLoad(shape, Layout(tp_size)))
    return Costs(
        device=device,
        source=source,
        shape=shape,
        kv_tokens=kv_tokens,
        step=step,
        worst_error=max(abs(step.predict(seen) / seen.seconds - 1) for seen in observations),
        tp_size=tp_size if tp_size > 1 else None,
    )


def _check(observations: Sequence[Observation]) -> None:
    for seen in observations:
        sizes = seen.decodes, seen.decode_context, seen.prompt_tokens, seen.prompt_context
        numbers = all(isfinite(number) and number >= 0 for number in (seen.seconds, *sizes))
        if not (numbers and seen.seconds and seen.decodes + seen.prompt_tokens):
            raise ValueError(f"a step has tokens and takes time, unlike {seen}")
    decodes = {(seen.decodes, seen.decode_context) for seen in observations if seen.decodes}
    prompts = {(o.prompt_tokens, o.prompt_context) for o in observations if o.prompt_tokens}
    if len(decodes) < 3 or len(prompts) < 2:
        raise ValueError(
            "a fit needs at least 3 kinds of decode step and 2 of prefill step, "
            f"and has {len(decodes)} and {len(prompts)}"
        )


def _search(observations: Sequence[Observation], load: RankLoad) -> StepCost:
    found: dict[tuple[int, int], Fitted] = {}

    def best(firsts: range, seconds: range) -> tuple[int, int]:
        for pair in ((first, second) for first in firsts for second in seconds):
            if pair not in found:
                found[pair] = _fit_at(KNEES[pair[0]], KNEES[pair[1]], observations, load)
        return min(found, key=lambda pair: found[pair][0])

    def around(index: int) -> range:
        return range(max(0, index - COARSE), min(len(KNEES), index + COARSE + 1))

    if not load.expert_bytes:
        return found[best(range(len(KNEES)), range(1))][1]
    coarse = range(0, len(KNEES), COARSE)
    pair = best(coarse, coarse)
    while (nearby := best(*map(around, pair))) != pair:
        pair = nearby
    return found[pair][1]


def _fit_at(
    knee: float, experts_knee: float, observations: Sequence[Observation], load: RankLoad
) -> Fitted:
    """Given the knees, the model is linear in the rest.

    Large steps cannot tell the experts' arithmetic from the other weights', so both get one rate.
    """
    routed = load.routed_weights / load.common_weights
    unit = StepCost(0, knee, 1, 0, 0, 0, experts_knee * routed, per_routed_token=routed)
    unit = unit.shaped_for(load)
    several = np.array([seen.decodes + seen.prompt_tokens > 1 for seen in observations])
    several &= not several.all()  # Without a step of one token, that cost is part of `fixed`.
    rows = [
        (1, batched, unit.predict(seen), seen.decodes, *unit.contexts(seen))
        for seen, batched in zip(observations, several, strict=True)
    ]
    terms = np.array(rows) / np.array([[seen.seconds] for seen in observations])
    scales = np.linalg.norm(terms, axis=0)
    scales[scales == 0] = 1  # A tiny scale would turn an absent term's rounding error into a cost.
    terms, ones = terms / scales, np.ones(len(rows))
    least, best = float("inf"), np.zeros(TERMS)
    # With so few terms, trying each subset is the simplest way to keep all of them non-negative.
    for size in range(TERMS, 0, -1):
        for subset in map(list, combinations(range(TERMS), size)):
            found = np.zeros(TERMS)
            found[subset] = np.linalg.lstsq(terms[:, subset], ones)[0]
            error = float(np.sum((terms @ found - ones) ** 2))
            if found.min() >= 0 and error < least:
                least, best = error, found
        if size == TERMS and isfinite(least):
            break
    fixed, batched, per_token, per_decode, decode_context, prompt_context = (best / scales).tolist()
    return least, replace(
        unit,
        fixed=fixed,
        batched=batched,
        weights=unit.weights * per_token,
        per_token=per_token,
        per_decode=per_decode,
        per_decode_context=decode_context,
        per_prompt_context=prompt_context,
        experts=unit.experts * per_token,
        per_routed_token=routed * per_token,
    )
