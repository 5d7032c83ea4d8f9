"""Which class of requests gets its prompt tokens into a step first."""

from collections.abc import Iterable

from common.scheduler.batch import Batch
from common.scheduler.sequence import Sequence
from common.wire.request_class import RequestClass

PASSED_TOKENS_PER_SECOND = 4096
MOST_PASSED_SECONDS = 4.0


def passed_seconds(prompt_tokens: int) -> float:
    """For how long shorter prompts go before this one. Clients expect a longer one to wait more."""
    return min(prompt_tokens / PASSED_TOKENS_PER_SECOND, MOST_PASSED_SECONDS)


class PromptOrder:
    """Once its oldest prompt has been passed for long enough, a class takes even turns by the step.

    So a flood of one class holds up no other, whether that one's prompts are shorter or longer.
    """

    def __init__(self) -> None:
        self._led_at: dict[RequestClass, int] = {}
        self._steps = 0

    def classes(self, sequences: Iterable[Sequence], now: float) -> list[RequestClass]:
        """In the order of their turns. Each class's oldest sequence must come before its others."""
        turns: dict[RequestClass, tuple[float, int]] = {}
        for sequence in sequences:
            if (its := sequence.request_class) not in turns:
                due = sequence.arrived_at + passed_seconds(len(sequence.tokens))
                turns[its] = max(due, now), self._led_at.get(its, 0)
        return sorted(turns, key=turns.__getitem__)

    def sort(self, sequences: list[Sequence], now: float) -> list[Sequence]:
        """The same for the sequences, which keep their order within a class."""
        places = {each: place for place, each in enumerate(self.classes(sequences, now))}
        return sorted(sequences, key=lambda each: places[each.request_class])

    def note(self, batch: Batch) -> None:
        """The class of the step's first chunk has had its turn. The others keep their places."""
        if batch.prompt_tokens:
            self._steps += 1
            self._led_at[batch.sequences[batch.step.decodes].request_class] = self._steps
