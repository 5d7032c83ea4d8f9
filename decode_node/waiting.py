"""The sequences that wait for rows and pages on a decode worker, and whose turn it is."""

from bisect import insort_left, insort_right
from collections import Counter
from collections.abc import Iterator
from math import inf
from operator import attrgetter

from common.scheduler.sequence import Sequence
from common.wire.request_class import PATIENCE_SECONDS, RECENT_SECONDS, RequestClass

OVERTAKE_SECONDS = 2.0
"""How long shorter requests may pass one that does not fit."""


class WaitingQueue:
    """The class with the fewest rows goes first, and within a class the oldest request."""

    def __init__(self) -> None:
        self.sequences: dict[int, Sequence] = {}
        """By attempt."""
        self.rows: Counter[RequestClass] = Counter()
        """How many sequences of each class are admitted."""
        self.admitted_at = 0.0
        """When the last one was."""
        self._classes: dict[RequestClass, list[Sequence]] = {}
        self._retracted: set[int] = set()
        self._blocked: tuple[int, float] | None = None
        """The attempt whose turn it is and that does not fit, and since when."""
        self._next_probe = 0.0

    def __len__(self) -> int:
        return len(self.sequences)

    def add(self, sequence: Sequence, retracted: bool = False) -> None:
        self.sequences[sequence.attempt] = sequence
        queue = self._classes.setdefault(sequence.request_class, [])
        insort = insort_left if retracted else insort_right
        insort(queue, sequence, key=attrgetter("arrived_at"))
        if retracted:
            self._retracted.add(sequence.attempt)

    def discard(self, sequence: Sequence) -> None:
        if self.sequences.pop(sequence.attempt, None):
            self._retracted.discard(sequence.attempt)
            (queue := self._classes[sequence.request_class]).remove(sequence)
            if not queue:
                del self._classes[sequence.request_class]

    def admit(self, sequence: Sequence, now: float) -> None:
        """With its forks. A probe takes a free row only after a request in turn has had one."""
        if sequence is not self._classes[sequence.request_class][0]:
            self._next_probe = inf
        elif self._next_probe == inf:
            self._next_probe = now + PATIENCE_SECONDS
        self.discard(sequence)
        self.admitted_at = now
        for member in sequence.with_forks:
            member.admitted_at = now
            self.rows[member.request_class] += 1

    def unstarted(self) -> list[Sequence]:
        return [s for attempt, s in self.sequences.items() if attempt not in self._retracted]

    def in_turn(self, now: float) -> Iterator[Sequence]:
        """Each next one depends on which of those before it have been admitted meanwhile."""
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
        """The oldest of each class, from the class with the fewest rows."""
        heads = [queue[0] for queue in self._classes.values()]
        return sorted(heads, key=lambda s: (self.rows[s.request_class], s.arrived_at))

    def probes(self, now: float) -> list[Sequence]:
        """Newest first."""
        probes = filter(None, (self._probe(each, now) for each in self._classes))
        return sorted(probes, key=lambda s: -s.arrived_at)

    def may_be_overtaken(self, sequence: Sequence, now: float) -> bool:
        """For the one whose turn it is, when it does not fit."""
        if sequence.attempt in self._retracted:
            return False
        if not self._blocked or self._blocked[0] != sequence.attempt:
            self._blocked = sequence.attempt, now
        return now - self._blocked[1] < OVERTAKE_SECONDS

    def _probe(self, each: RequestClass, now: float) -> Sequence | None:
        """The newest that has not run here, if its class has a backlog."""
        queue = self._classes[each]
        if each.is_probed and now - queue[0].arrived_at >= PATIENCE_SECONDS:
            for sequence in reversed(queue):
                if now - sequence.arrived_at > RECENT_SECONDS:
                    break
                if sequence.attempt not in self._retracted:
                    return sequence
        return None
