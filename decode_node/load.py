"""How far a decode worker's streams slow each other down.

A device that is always busy need not be full: a GPU steps a hundred streams almost as fast as one.
What a further worker would win back is the time that a step takes beyond a lone stream's. So the
device counts as full once that has doubled a step.
"""

from common.scheduler.batch import Batch

WINDOW_STEPS = 8
"""Steps are timed so many together, since two results may reach the engine at once."""
FEWEST_TO_FILL = 5
"""Fewer streams never fill a device. If they are slow, it is for their context or a busy host."""


class Slowdown:
    def __init__(self) -> None:
        self.load = 0.0
        """From 0 to 1, while the device computes."""
        self._began = 0.0
        self._steps = self._tokens = self._prompt_tokens = 0
        self._seconds = 0.0
        self._lone_step: float | None = None
        """In seconds."""
        self._smallest: tuple[float, float] | None = None
        """The tokens and seconds of the smallest steps so far."""

    def device_idle(self, now: float) -> None:
        self._began = now

    def stepped(self, batch: Batch, now: float) -> None:
        step = batch.step
        streams = step.drafts[0].first_row if step.drafts else step.decodes
        self._steps += 1
        self._tokens += streams + batch.prompt_tokens
        self._prompt_tokens += batch.prompt_tokens
        self._seconds += now - self._began
        self._began = now
        if self._steps == WINDOW_STEPS:
            self._measure(self._tokens / WINDOW_STEPS, self._seconds / WINDOW_STEPS)
            self._steps = self._tokens = self._prompt_tokens = 0
            self._seconds = 0.0

    def _measure(self, tokens: float, seconds: float) -> None:
        if not self._prompt_tokens:
            self._smallest = min(self._smallest or (tokens, seconds), (tokens, seconds))
            self._lone_step = min(self._lone_step or seconds, seconds)
        lone = self._estimate_lone_step(tokens, seconds)
        slowdown = seconds / lone - 1 if lone > 0 else 0.0
        self.load = max(0.0, min(1.0, slowdown, (tokens - 1) / (FEWEST_TO_FILL - 1)))

    def _estimate_lone_step(self, tokens: float, seconds: float) -> float:
        """Where no stream has run alone, by the line through the smallest step and this one.

        Until steps of two sizes have been seen, each token is taken to cost the same. That errs
        towards a worker that is needed.
        """
        few, took = self._smallest or (tokens, seconds)
        each = max(0.0, seconds - took) / (tokens - few) if tokens >= 2 * few else took / few
        return min(max(took - each * (few - 1), took / few), self._lone_step or seconds)
