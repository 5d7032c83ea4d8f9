"""Which class of requests gets its prompt tokens into a step first."""

from collections.abc import Iterable

from common.scheduler.batch import Batch
from common.scheduler.sequence import Sequence
from common.wire.request_class import RequestClass


class RoundRobin:
    """Classes take turns, so a short prompt waits for only one chunk of a long one."""

    def __init__(self) -> None:
        self._led_at: dict[RequestClass, int] = {}
        self._steps = 0

    def order(self, classes: Iterable[RequestClass]) -> list[RequestClass]:
        """The class that has gone longest without being first in a step comes first."""
        return sorted(classes, key=lambda each: self._led_at.get(each, 0))

    def sort(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """The same for their sequences, which keep their order within a class."""
        return sorted(sequences, key=lambda each: self._led_at.get(each.request_class, 0))

    def note(self, batch: Batch) -> None:
        """Send the class of the step's first chunk to the back. The others keep their places."""
        if batch.prompt_tokens:
            self._steps += 1
            self._led_at[batch.sequences[batch.step.decodes].request_class] = self._steps
