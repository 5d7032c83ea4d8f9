"""A GPU and a network port that move no data, and only take the time."""

from collections.abc import Callable

from baton.sim.timeline import Timeline
from baton.tools.plan.deployment import Deployment
from common.step import LayersDone, Step, StepResult
from common.wire.messages import Sampling

END_TOKEN, OUTPUT_TOKEN, FIRST_PROMPT_TOKEN = range(3)


def ending_at(length: int) -> Sampling:
    """Makes the device sample the end token as the last of `length`. No scheduler can foresee it.

    The seed carries the length, since only a device reads it.
    """
    return Sampling(seed=length - 1, stop_token_ids=(END_TOKEN,))


class SimDevice:
    """Runs steps one after another."""

    def __init__(
        self,
        timeline: Timeline,
        deployment: Deployment,
        report: Callable[[LayersDone | StepResult], None],
    ) -> None:
        self._timeline, self._report = timeline, report
        self._cost, self._layers = deployment.step, deployment.shape.layers
        self._free_at = 0.0

    def launch(self, step: Step) -> None:
        starts, counts, decodes = step.starts, step.counts, step.decodes
        decode_context = sum(starts[:decodes]) + decodes
        prompt_tokens = len(step.tokens) - decodes
        prompt_context = step.context - decode_context if prompt_tokens else 0
        if self._cost.window:
            rows = list(map(self._cost.attended, starts, counts))
            decode_context, prompt_context = round(sum(rows[:decodes])), round(sum(rows[decodes:]))
        seconds = self._cost.seconds(decodes, decode_context, prompt_tokens, prompt_context)
        timeline = self._timeline
        began = max(timeline.now, self._free_at)
        self._free_at = began + seconds
        for layers in step.layer_groups:
            timeline.at(began + seconds * layers / self._layers, self._report, LayersDone(layers))
        tokens = [
            END_TOKEN if starts[row] + counts[row] == sampling.seed else OUTPUT_TOKEN
            for row, sampling in zip(step.samples, step.samplings, strict=True)
        ]
        timeline.at(self._free_at, self._report, StepResult(tokens, {}))


class Port:
    """Carries one read at a time, at the link's full rate."""

    def __init__(self, timeline: Timeline, bytes_per_s: float) -> None:
        self._timeline, self._bytes_per_s = timeline, bytes_per_s
        self._free_at = 0.0

    def carry(self, size: int) -> float:
        """When the last of so many more bytes will have passed."""
        self._free_at = max(self._timeline.now, self._free_at) + size / self._bytes_per_s
        return self._free_at
