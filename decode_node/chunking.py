"""Chunked prefill beside running streams: how many prompt tokens fit the ITL target.

Every stream waits for the whole step, and a token far into a long prompt costs several times what
an early one does. So a step is sized by its predicted time, and the prediction is fitted to the
steps that this worker has run.
"""

from math import sqrt
from operator import mul
from typing import NamedTuple

from common.step import Step

LEAST_CHUNK = 64
"""A step takes so many prompt tokens even if that is predicted to miss the target."""
LEAST_STRETCH = 1.5
"""Where the streams alone nearly miss the target, prompts may still make a step this much longer.
Otherwise they would starve."""
SLACK_STRETCH = 1.1
"""The same for a prompt that may use only spare time: see `Generate.in_slack`."""
TILE_TOKENS = 128
"""A step costs as much as the next multiple of this, so one that is cut short ends on one."""
MEMORY = 0.995
"""The weight that earlier steps keep with each new one."""
SWEEPS = 12
STREAM_STEPS = 8
"""What routers are told is smoothed over about so many steps."""


class Work(NamedTuple):
    """What a step's time is linear in."""

    steps: float
    tokens: float
    decode_context: float
    """The cached tokens that decode rows read. That is bound by memory."""
    prompt_context: float
    """The pairs of a prompt token and one that it attends to. That is bound by arithmetic."""
    prefixes: float = 0
    """The cached tokens before each chunk, which it reads, and with MLA expands, once."""

    @classmethod
    def of(cls, step: Step) -> "Work":
        prefixes = sum(step.starts[step.decodes :])
        return cls(1, len(step.tokens), step.decode_context, step.prompt_context, prefixes)


class StepCosts:
    """A least-squares fit of seconds to `Work`, with no cost below zero."""

    def __init__(self) -> None:
        self._costs = [0.0] * len(Work._fields)
        self._products = [[0.0] * len(Work._fields) for _ in Work._fields]
        self._timed = [0.0] * len(Work._fields)

    @property
    def each(self) -> Work:
        """The seconds for one unit of each kind of work."""
        return Work(*self._costs)

    def seconds(self, work: Work) -> float:
        return sum(map(mul, self._costs, work))

    def add(self, work: Work, seconds: float, weight: float) -> None:
        for i, amount in enumerate(work):
            self._timed[i] = MEMORY * self._timed[i] + weight * amount * seconds
            pairs = zip(self._products[i], work, strict=True)
            self._products[i] = [MEMORY * old + weight * amount * other for old, other in pairs]
        # Coordinate descent from the last fit. Tokens go first, so that they get the time which
        # the steps so far could not tell apart: that errs towards small chunks.
        costs, known = self._costs, [i for i in (1, 3, 2, 0, 4) if self._products[i][i]]
        for i in known * SWEEPS:
            a, b, c, d, e = row = self._products[i]  # Spelt out, this takes a third of the time.
            explained = a * costs[0] + b * costs[1] + c * costs[2] + d * costs[3] + e * costs[4]
            cost = costs[i] + (self._timed[i] - explained) / row[i]
            costs[i] = cost if cost > 0 else 0.0


class ChunkSizer:
    def __init__(self, target_seconds: float) -> None:
        self.target, self._costs = target_seconds, StepCosts()
        self.stream_seconds = 0.0
        """What the latest steps would have taken without their prompt tokens."""
        self._chunk = 0.0
        self._trusted_tokens = self._trusted_context = 0.0
        """The fit is not followed far beyond the steps that it has seen."""

    @property
    def prompt_costs(self) -> tuple[float, float]:
        """The seconds for a token, and for each one that it attends to, in chunks as of late."""
        each = self._costs.each
        return each.tokens, each.prompt_context + each.prefixes / max(self._chunk, LEAST_CHUNK)

    def measured(self, step: Step, seconds: float) -> None:
        if len(step.tokens) > step.decodes:
            self._fit(work := Work.of(step), seconds)
            self._chunk += (work.tokens - step.decodes - self._chunk) / STREAM_STEPS
            seconds = self._costs.seconds(Work(1, step.decodes, work.decode_context, 0))
        if step.decodes:
            self.stream_seconds += (seconds - self.stream_seconds) / STREAM_STEPS

    def _fit(self, work: Work, seconds: float) -> None:
        if predicted := self._costs.seconds(work):
            # A pause of the host makes one step look long and the next one short.
            seconds = min(max(seconds, predicted / 2), predicted * 2)
        self._costs.add(work, seconds, max(seconds, self.target) ** -2)
        # Twice the work takes at most twice the time, whatever the costs are.
        reach = max(2.0, self.target / seconds) if seconds else 2.0
        self._trusted_tokens = max(self._trusted_tokens, work.tokens * reach)
        self._trusted_context = max(self._trusted_context, work.prompt_context * reach)

    def room(self, step: Step, start: int, wanted: int, in_slack: bool = False) -> int:
        """How many of a prompt's `wanted` tokens from position `start` on the step can take."""
        work, each = Work.of(step), self._costs.each
        streams = self._costs.seconds(Work(1, step.decodes, work.decode_context, 0))
        stretch = SLACK_STRETCH if in_slack else LEAST_STRETCH
        left = max(self.target, stretch * streams) - self._costs.seconds(work)
        fitting = min(
            _affordable(left - each.prefixes * start, each.tokens, each.prompt_context, start),
            _affordable(self._trusted_context - work.prompt_context, 0, 1, start),
            self._trusted_tokens - work.tokens,
        )
        if fitting >= wanted:
            return wanted
        total = int(work.tokens + fitting)
        if total >= 2 * TILE_TOKENS:
            total -= total % TILE_TOKENS
        return min(
            wanted, max(total, step.decodes + LEAST_CHUNK, len(step.tokens)) - len(step.tokens)
        )


def _affordable(budget: float, per_token: float, per_pair: float, start: int) -> float:
    """The n for which n tokens, and their n * start + n * n / 2 pairs, cost the budget."""
    first = per_token + per_pair * start
    if budget <= 0 or not (first or per_pair):
        return 0.0
    return 2 * budget / (first + sqrt(first * first + 2 * per_pair * budget))
