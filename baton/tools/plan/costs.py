"""What a step costs on one device: the model, its fit to measurements, and its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import hypot, isfinite
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import replace

from baton.tools.plan.shape import Shape, Size, Window

FORMAT = 1
SHIPPED = Path(__file__).with_name("h100.json")
MAX_FILE_CHARACTERS = 1 << 20
TERMS = 5
"""The terms that are fitted for a dense model. A MoE model has one more."""
KNEES = (0.0, *(2 ** (eighth / 8) for eighth in range(89)))
"""Candidates for the batch size, up to 2,048 tokens, at which a step turns compute-bound."""

Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]


@dataclass(frozen=True)
class Observation:
    """One kind of step and how long it takes. The fields may be means over similar steps."""

    seconds: float
    decodes: float = 0
    """The sequences that generate a token in it."""
    decode_context: float = 0
    """The tokens that those sequences attend to, summed over them."""
    prompt_tokens: float = 0
    prompt_context: float = 0
    """The tokens that the prompt tokens attend to, summed over them."""


class StepCost(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The constants of the formula in docs/bench.md. The names are keys of the costs file."""

    fixed: Seconds
    weights: Seconds
    """To read the weights once."""
    per_token: Seconds
    """To multiply one token by the weights, which overlaps with reading them."""
    per_decode: Seconds
    per_decode_context: Seconds
    per_prompt_context: Seconds
    experts: Seconds = 0.0
    """To read every routed expert once."""
    expert_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    window: Window | None = None

    def seconds(
        self, decodes: float, decode_context: float, prompt_tokens: float, prompt_context: float
    ) -> float:
        """Each context is the sum of `attended` over the sequences."""
        # The longer of reading and multiplying decides, with a rounded corner between the two.
        return (
            self.fixed
            + hypot(self.weights, self.per_token * (decodes + prompt_tokens))
            + self.per_decode * decodes
            + self.per_decode_context * decode_context
            + self.per_prompt_context * prompt_context
            + self.experts * _touched(self.expert_share, decodes + prompt_tokens)
        )

    def attended(self, start: float, tokens: float) -> float:
        return _attended(self.window, start, tokens)

    def predict(self, seen: Observation) -> float:
        decode_context, prompt_context = _contexts(self.window, seen)
        return self.seconds(seen.decodes, decode_context, seen.prompt_tokens, prompt_context)


def _touched(share: float, tokens: float) -> float:
    """The share of the experts that some token chooses, if all are equally popular."""
    return float(1 - (1 - share) ** tokens)


def _attended(window: Window | None, start: float, tokens: float) -> float:
    """How many tokens a chunk at position `start` attends to in all, averaged over the layers."""

    def triangle(end: float) -> float:
        return max(0, end) * (end + 1) / 2

    end = start + tokens
    whole = triangle(end) - triangle(start)
    if not window:
        return whole
    return whole - window.share * (triangle(end - window.tokens) - triangle(start - window.tokens))


def _contexts(window: Window | None, seen: Observation) -> tuple[float, float]:
    """The decode and prompt contexts under a window, for equally long, uncached sequences."""
    if not window:
        return seen.decode_context, seen.prompt_context
    length = seen.decode_context / (seen.decodes or 1)
    prompt = max(1, 2 * seen.prompt_context / (seen.prompt_tokens or 1) - 1)
    return (
        seen.decodes * _attended(window, length - 1, 1),
        seen.prompt_tokens * _attended(window, 0, prompt) / prompt,
    )


class Costs(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    format: int = FORMAT
    device: str
    source: str
    """Where the observations came from."""
    shape: Shape
    """The model that was measured."""
    kv_tokens: Size
    """That model's KV pool, with the device to itself."""
    step: StepCost
    worst_error: float
    """The largest relative difference between an observation and the fit."""

    def step_for(self, shape: Shape) -> StepCost:
        """The costs for another model: each term is scaled by the size that it depends on."""
        step, fitted = self.step, self.shape
        if bool(shape.latent) != bool(fitted.latent):
            raise ValueError(
                "latent attention runs other kernels than ordinary attention, so the step costs of "
                "one say nothing of the other: measure with `baton bench fit`, and give --costs"
            )
        if fitted.expert_bytes:
            per_expert_byte = step.experts / fitted.expert_bytes
        else:
            per_expert_byte = (step.fixed + step.weights) / fitted.bytes_read
        arithmetic = shape.layer_weights / fitted.layer_weights
        # A fit may put the reading of the weights into either of the first two terms.
        reading = shape.bytes_read / fitted.bytes_read
        return StepCost(
            step.fixed * reading,
            step.weights * reading,
            step.per_token * arithmetic,
            step.per_decode * arithmetic,
            step.per_decode_context * shape.kv_token_bytes / fitted.kv_token_bytes,
            step.per_prompt_context * shape.attention_width / fitted.attention_width,
            per_expert_byte * shape.expert_bytes,
            shape.expert_share,
            shape.window,
        )

    def kv_tokens_for(self, shape: Shape) -> int:
        """The KV pool that the same memory leaves another model; 0 if its weights do not fit."""
        memory = self.shape.bytes_stored + self.kv_tokens * self.shape.kv_token_bytes
        return max(0, (memory - shape.bytes_stored) // shape.kv_token_bytes)


def fit(
    observations: Sequence[Observation], *, shape: Shape, kv_tokens: int, device: str, source: str
) -> Costs:
    """The costs with the least squared relative error, none of them negative.

    Each term needs steps that vary it: few and many rows, short and long contexts and prompts.
    """
    _check(observations)
    fits = (_fit_at(knee, observations, shape) for knee in KNEES)
    step = min(fits, key=lambda found: found[0])[1]
    worst = max(abs(step.predict(seen) / seen.seconds - 1) for seen in observations)
    return Costs(
        device=device, source=source, shape=shape, kv_tokens=kv_tokens, step=step, worst_error=worst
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


def _fit_at(
    knee: float, observations: Sequence[Observation], shape: Shape
) -> tuple[float, StepCost]:
    """The squared error and the costs. Given the knee, the model is linear in the rest."""
    rows = [
        (1, hypot(knee, tokens), seen.decodes, *_contexts(shape.window, seen), touched)
        for seen in observations
        for tokens in [seen.decodes + seen.prompt_tokens]
        for touched in [_touched(shape.expert_share, tokens)]
    ]
    terms = np.array(rows) / np.array([[seen.seconds] for seen in observations])
    scales = np.linalg.norm(terms, axis=0).clip(min=1e-12)
    terms, ones = terms / scales, np.ones(len(rows))
    least, best = float("inf"), np.zeros(TERMS + 1)
    count = TERMS + bool(shape.expert_bytes)
    # With so few terms, trying each subset is the simplest way to keep all of them non-negative.
    for size in range(1, count + 1):
        for subset in map(list, combinations(range(count), size)):
            found = np.zeros(TERMS + 1)
            found[subset] = np.linalg.lstsq(terms[:, subset], ones)[0]
            error = float(np.sum((terms @ found - ones) ** 2))
            if found.min() >= 0 and error < least:
                least, best = error, found
    fixed, per_token, *others = (best / scales).tolist()
    step = StepCost(fixed, knee * per_token, per_token, *others)
    return least, replace(step, expert_share=shape.expert_share, window=shape.window)


def save(costs: Costs, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(costs), indent=1) + b"\n")


class _Versioned(msgspec.Struct):
    format: int


def load(path: Path) -> Costs:
    remedy = "`baton bench fit` writes one"
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            content = file.read(MAX_FILE_CHARACTERS)
    except OSError as error:
        raise ValueError(f"cannot read the step costs in {path}: {error.strerror}") from None
    try:
        if (found := msgspec.json.decode(content, type=_Versioned).format) != FORMAT:
            raise ValueError(f"its format is {found}, and this release reads {FORMAT}")
        costs = msgspec.json.decode(content, type=Costs)
        if not costs.step.seconds(1, 1, 0, 0) or not costs.step.seconds(0, 0, 1, 1):
            raise ValueError("its steps take no time")
    except ValueError as error:
        raise ValueError(f"{path} is not a file of step costs ({error}): {remedy}") from None
    return costs
