"""The sequences that wait for rows and pages on a decode worker, and whose turn it is."""

from bisect import insort_left, insort_right
from collections import Counter
from collections.abc import Iterator
from math import inf
from operator import attrgetter

from common.scheduler.sequence import Sequence, Status
from common.wire.request_class import PATIENCE_SECONDS, RECENT_SECONDS, RequestClass

OVERTAKE_SECONDS = 2.0
"""How long shorter requests may pass one that does not fit."""


class WaitingQueue:
    """The class with the fewest rows goes first, and within a class the oldest request.

    The exception is a *probe*: see `RequestClass.is_probed`.
    """

    def __init__(self) -> None:
        self.sequences: dict[int, Sequence] = {}
        """By attempt."""
        self.rows: Counter[RequestClass] = Counter()
        """How many sequences of each class are admitted."""
        self.admitted_at = 0.0
        """When the last sequence was admitted."""
        self._classes: dict[RequestClass, list[Sequence]] = {}
        self._blocked: tuple[int, float] | None = None
        """The attempt whose turn it is and that does not fit, and since when."""
        self._next_probe = 0.0

    def __len__(self) -> int:
        return len(self.sequences)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.attempt] = sequence
        queue = self._classes.setdefault(sequence.request_class, [])
        insort = insort_left if sequence.status is Status.RETRACTED else insort_right
        insort(queue, sequence, key=attrgetter("arrived_at"))

    def discard(self, sequence: Sequence) -> None:
        if self.sequences.pop(sequence.attempt, None):
            (queue := self._classes[sequence.request_class]).remove(sequence)
            if not queue:
                del self._classes[sequence.request_class]

    def admit(self, sequence: Sequence, now: float) -> None:
        """Count it and its forks as admitted. After a probe, an oldest request must come next."""
        if sequence is not self._classes[sequence.request_class][0]:
            self._next_probe = inf
        elif self._next_probe == inf:
            self._next_probe = now + PATIENCE_SECONDS
        self.discard(sequence)
        self.admitted_at = now
        for choice in sequence.with_forks:
            choice.admitted_at = now
            self.rows[choice.request_class] += 1

    def in_turn(self, now: float) -> Iterator[Sequence]:
        """The order of admission. It is lazy, since admitting one changes which class is next."""
        queues = {each: queue[::-1] for each, queue in self._classes.items()}
        for each, queue in queues.items() if now >= self._next_probe else ():
            if probe := self._probe(each, now):
                queue.remove(probe)
                queue.append(probe)
        while queues:
            each = min(queues, key=lambda c: (self.rows[c], queues[c][-1].arrived_at))
            yield queues[each].pop()
            if not queues[each]:
                del queues[each]

    def heads(self) -> list[Sequence]:
        """The oldest request of each class, starting with the class that has the fewest rows."""
        heads = [queue[0] for queue in self._classes.values()]
        return sorted(heads, key=lambda s: (self.rows[s.request_class], s.arrived_at))

    def probes(self, now: float) -> list[Sequence]:
        """Newest first."""
        probes = filter(None, (self._probe(each, now) for each in self._classes))
        return sorted(probes, key=lambda s: -s.arrived_at)

    def may_be_overtaken(self, sequence: Sequence, now: float) -> bool:
        """Whether others may pass this sequence, whose turn it is but which does not fit."""
        if sequence.status is Status.RETRACTED:
            return False
        if not self._blocked or self._blocked[0] != sequence.attempt:
            self._blocked = sequence.attempt, now
        return now - self._blocked[1] < OVERTAKE_SECONDS

    def _probe(self, each: RequestClass, now: float) -> Sequence | None:
        """If the class has a backlog: its newest request, if that is recent and has not run."""
        queue = self._classes[each]
        if each.is_probed and now - queue[0].arrived_at >= PATIENCE_SECONDS:
            for sequence in reversed(queue):
                if now - sequence.arrived_at > RECENT_SECONDS:
                    break
                if sequence.status is not Status.RETRACTED:
                    return sequence
        return None
