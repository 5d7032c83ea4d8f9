"""Opens and closes attempts, and writes the orders that tell their workers."""

from random import Random

from common.wire.messages import Cancel, Fork, Generate, Prefill
from router.core.actions import Action, Planned, Send
from router.core.poison import is_suspect
from router.core.policy import Placement
from router.core.sequence import RoutedSequence
from router.core.worker import Attempt, AttemptLoad, Worker


class Attempts:
    def __init__(self, random: Random, actions: list[Action]) -> None:
        self.by_id: dict[int, Attempt] = {}
        """Every attempt of a sequence that has not ended."""
        self._random = random
        self._actions = actions

    def start(
        self, sequence: RoutedSequence, forks: list[RoutedSequence], plan: Placement, now: float
    ) -> None:
        """`forks` are the other choices that share its prefill."""
        prefill, decode = plan.prefill, plan.decode
        attempt = self._open(sequence, plan, now)
        job = sequence.job(attempt.id, is_suspect(sequence), now)
        if job.suspect:
            for worker in plan.workers:
                worker.trial, worker.trial_taken = attempt.id, False
        if prefill:
            self._actions.append(Send(prefill.address, Prefill(job, handoff=decode is not None)))
        if decode:
            beside = Placement(None, decode, plan.tail, {decode: AttemptLoad()})
            others = [self._open(fork, beside, now) for fork in forks]
            together = [attempt, *others] if others else []
            for member in together:
                member.forks = together
            seeds = [Fork(other.id, other.sequence.sampling.seed) for other in others]
            source = prefill.message_address if prefill else None
            self._actions.append(Send(decode.address, Generate(job, source, seeds, plan.tail)))
        self._actions.append(Planned(plan.route, list(attempt.forks or [attempt])))

    def withdraw(self, sequence: RoutedSequence) -> None:
        """Take the current attempt back from its workers."""
        assert sequence.current is not None
        attempt = self.by_id[sequence.current]
        sequence.current = None
        for worker in attempt.workers:
            if worker.release(attempt):
                self._actions.append(Send(worker.address, Cancel(attempt.id)))

    def forget(self, sequence: RoutedSequence) -> None:
        while sequence.attempts:
            del self.by_id[sequence.attempts.pop()]

    def held_by(self, worker: Worker) -> list[Attempt]:
        return [self.by_id[attempt_id] for attempt_id in worker.attempts]

    def _open(self, sequence: RoutedSequence, plan: Placement, now: float) -> Attempt:
        limit = sequence.max_new_tokens
        if plan.decode:
            limit = min(limit, plan.decode.info.kv_tokens_total - len(sequence.prompt))
        number, start = self._random.getrandbits(63), len(sequence.output)
        attempt = Attempt(number, sequence, plan.prefill, plan.decode, start, limit, now)
        attempt.local_tail = plan.tail is not None
        self.by_id[attempt.id] = attempt
        sequence.attempts.append(attempt.id)
        sequence.current = attempt.id
        for worker, share in plan.shares.items():
            worker.hold(attempt, share, now)
        return attempt
