"""The load on a decode worker's device, measured as how much batching has slowed its steps.

A device that is always busy need not be full: a GPU decodes a hundred streams almost as fast as
one. Another worker could only win back the time by which a step exceeds that of a single stream.
So the device counts as full when its steps take twice as long as a single stream's would.
"""

from common.scheduler.batch import Batch

WINDOW_STEPS = 8
"""Steps are timed in groups of this many, since two results may reach the engine at once."""
FEWEST_TO_FILL = 5
"""Fewer streams never count as full. Only long contexts or a busy host slow them."""


class Slowdown:
    def __init__(self) -> None:
        self.load = 0.0
        """From 0 to 1, while the device computes."""
        self._steps = self._tokens = self._prompt_tokens = 0
        self._seconds = 0.0
        self._lone_step: float | None = None
        """The seconds of the fastest decode steps so far. A single stream is no slower."""
        self._smallest: tuple[float, float] | None = None
        """The mean tokens and seconds of the window with the smallest decode steps so far."""

    def stepped(self, batch: Batch) -> None:
        step = batch.step
        streams = step.drafts[0].first_row if step.drafts else step.decodes
        self._steps += 1
        self._tokens += streams + batch.prompt_tokens
        self._prompt_tokens += batch.prompt_tokens
        self._seconds += batch.seconds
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
        """A single stream's step time, extrapolated from the smallest steps and the present ones.

        Until those differ enough in size, time is taken as proportional to tokens. That overstates
        the load, which is safer than having an autoscaler remove a worker that is needed.
        """
        few, took = self._smallest or (tokens, seconds)
        each = max(0.0, seconds - took) / (tokens - few) if tokens >= 2 * few else took / few
        return min(max(took - each * (few - 1), took / few), self._lone_step or seconds)
