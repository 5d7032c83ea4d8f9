"""Moves each sequence from the queue to its workers, back again after a fault, and to its end."""

from router.core import poison as blame
from router.core.actions import Abort, AbortReason, Action, Incident, ReplanCause, Replanned
from router.core.attempts import Attempts
from router.core.queue import RequestQueue
from router.core.sequence import RoutedSequence
from router.core.worker import Attempt, Worker


class Placer:
    def __init__(
        self,
        queue: RequestQueue,
        attempts: Attempts,
        actions: list[Action],
        worker_wait: float,
        max_worker_deaths: int,
    ) -> None:
        self._queue, self._attempts, self._actions = queue, attempts, actions
        self._worker_wait, self._max_worker_deaths = worker_wait, max_worker_deaths
        self.may_start = False
        """Whether something has happened that could let a queued sequence start."""

    def submit(self, sequence: RoutedSequence) -> None:
        self._queue.add(sequence)
        self.may_start = True

    def start_queued(self, now: float) -> None:
        self.may_start = False
        for sequence, plan in self._queue.plans(now):
            forks = self._queue.take_forks(sequence) if plan.decode else []
            self._attempts.start(sequence, forks, plan, now)

    def replan(self, attempt: Attempt, cause: ReplanCause) -> None:
        """Choices that have not started move together, so that they share a prefill again."""
        together = [] if attempt.on_decode else [a for a in attempt.forks if not a.on_decode]
        for member in reversed(together or [attempt]):
            if not member.over:
                self._requeue(member, cause)

    def evacuate(self, worker: Worker, cause: ReplanCause) -> None:
        # Each goes to the front of the queue, so the oldest has to go last.
        for attempt in reversed(self._attempts.held_by(worker)):
            self.replan(attempt, cause)

    def review_stranded(self, now: float) -> None:
        for sequence in self._queue.review_stranded(since=now - self._worker_wait):
            detail = f"no worker that can serve this request came within {self._worker_wait:g} s"
            self.abort(sequence, "unavailable", detail + self._queue.why_stranded(sequence))
        for sequence in self._queue.orphans():
            detail = (
                f"this answer began under weight version {sequence.model.version!r}, whose last "
                "worker was aborted or lost in an update: send the request again"
            )
            self.abort(sequence, "weights_replaced", detail)
        self.may_start = True

    def end(self, sequence: RoutedSequence) -> None:
        self._withdraw(sequence)
        sequence.forks, sequence.batch = [], []
        self._attempts.forget(sequence)

    def abort(self, sequence: RoutedSequence, reason: AbortReason, detail: str) -> None:
        self.end(sequence)
        self._actions.append(Abort(sequence, reason, detail))

    def _requeue(self, attempt: Attempt, cause: ReplanCause) -> None:
        sequence = attempt.sequence
        if blame.lone_deaths(sequence) >= self._max_worker_deaths:
            detail = f"{sequence.deaths} workers in a row failed while computing this request"
            incident = Incident("poison_request", f"gave up a request: {detail}", sequence)
            self._actions.append(incident)
            return self.abort(sequence, "poison", f"{detail}, so it is not tried again")
        self._withdraw(sequence)
        self._actions.append(Replanned(cause, attempt))
        self.submit(sequence)

    def _withdraw(self, sequence: RoutedSequence) -> None:
        if sequence.current is None:
            return self._queue.remove(sequence)
        self._attempts.withdraw(sequence)
        self.may_start = True
