"""The sequences that a worker holds, their statuses, and what it tells their routers."""

from collections import defaultdict
from collections.abc import Callable

from common.scheduler.batch import Samples
from common.scheduler.encoding import MediaEncoder
from common.scheduler.role import Order
from common.scheduler.sequence import TRANSITIONS, Sequence, Status
from common.wire.messages import Cause, Failed, FinishReason, Generate, Message, Tokens

REMEMBER_SECONDS = 60.0
"""For at least this long, an order for an attempt that has ended is ignored.

If it ran again, the router could not tell the second run's tokens from the first's. And the first
run's confirmation would vouch for pages that were read after their lease had ended.
"""


class Observer:
    """Hooks for metrics, logs and traces. No decision may depend on them."""

    def moved(self, sequence: Sequence) -> None:
        """It has a new status."""

    def gave_up(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        """It is about to end, and its router has been told why."""

    def stepped(self, tokens: int) -> None:
        """A step has ended, whose decode rows generated so many tokens."""


class RequestTable:
    def __init__(self, send: Callable[[bytes, Message], None], observer: Observer) -> None:
        self.send, self.observer = send, observer
        self.sequences: dict[int, Sequence] = {}
        """By attempt."""
        self.encoder: MediaEncoder | None = None
        """A worker that has a vision tower sets it before it serves."""
        self._ended: set[int] = set()
        self._ended_earlier: set[int] = set()
        self._forget_at = 0.0

    def knows(self, attempt: int) -> bool:
        return attempt in self.sequences or attempt in self._ended or attempt in self._ended_earlier

    def add(self, order: Order, router: bytes, now: float) -> Sequence:
        """Make the order's sequence and its forks."""
        sequence = self.sequences[order.job.attempt] = Sequence(order.job, router, now)
        for fork in order.forks if isinstance(order, Generate) else ():
            if not self.knows(fork.attempt):
                self.sequences[fork.attempt] = sequence.add_fork(order.job, fork)
        return sequence

    def move(self, sequence: Sequence, status: Status) -> None:
        if status not in TRANSITIONS[sequence.status]:
            raise RuntimeError(f"a sequence cannot go from {sequence.status.name} to {status.name}")
        sequence.status = status
        self.observer.moved(sequence)

    def emit(self, samples: Samples) -> list[Sequence]:
        """Send the tokens, in one message for each router. Returns the sequences that they end.

        They must not have been added to their sequences yet.
        """
        sequences, tokens, logprobs = samples
        attempts = [s.attempt for s in sequences]
        positions = [len(s.tokens) - s.prompt_length for s in sequences]
        for row in range(1, len(attempts)) if len(set(attempts)) < len(attempts) else ():
            if attempts[row] == attempts[row - 1]:
                positions[row] = positions[row - 1] + 1
        finished: dict[int, FinishReason] = {}
        for row, s in enumerate(sequences):
            if tokens[row] in s.sampling.stop_token_ids:
                finished[row] = "stop"
            elif s.prompt_length + positions[row] + 1 >= s.max_length:
                finished[row] = "length"
        firsts = [row for row, at in enumerate(positions) if not at] if 0 in positions else []
        cached = {row: sequences[row].cached for row in firsts if sequences[row].cached}
        whole = Tokens(attempts, positions, tokens, finished, logprobs, cached)
        routers = [s.router for s in sequences]
        if routers and routers.count(routers[0]) == len(routers):
            self.send(routers[0], whole)
        else:
            rows = defaultdict(list)
            for row, router in enumerate(routers):
                rows[router].append(row)
            for router, own in rows.items():
                self.send(router, whole.select(own))
        return [sequences[row] for row in finished]

    def end(self, sequence: Sequence) -> None:
        del self.sequences[sequence.attempt]
        self.bar(sequence.attempt)
        self.move(sequence, Status.ENDED)
        sequence.drop_pages()

    def bar(self, attempt: int) -> None:
        """Take no order for this attempt."""
        self._ended.add(attempt)

    def report(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        """Tell the router that this worker gives the attempt up."""
        self.send(sequence.router, Failed(sequence.attempt, cause, detail))
        self.observer.gave_up(sequence, cause, detail)

    def tick(self, now: float) -> None:
        if now >= self._forget_at:
            self._forget_at = now + REMEMBER_SECONDS
            self._ended_earlier, self._ended = self._ended, set()
