"""Takes the core's events, and checks each token and failure that a worker reports.

`Placer` starts, moves and ends the sequences, and `Health` watches the workers.
"""

from dataclasses import dataclass
from random import Random

from common.wire.info import WorkerInfo
from common.wire.messages import (
    CacheChanges,
    Cancel,
    Cause,
    Failed,
    FinishReason,
    ListCache,
    Logprobs,
    Pong,
    Tokens,
    ToRouter,
)
from router.core import poison as blame
from router.core.actions import Action, Emit, Send
from router.core.attempts import Attempts
from router.core.fleet import AVOID_PAIR_SECONDS, Fleet
from router.core.health import Health
from router.core.index import CacheIndex
from router.core.placement import Placer
from router.core.policy import Routing, RoutingPolicy
from router.core.queue import RequestQueue
from router.core.sequence import RoutedSequence
from router.core.worker import Attempt, Worker

MAX_TICK_SECONDS = 1.0
BUSY_SECONDS = 0.5
"""The longest pause after a worker has refused a suspect. Random, so that routers take turns."""


@dataclass(frozen=True)
class DispatchSettings:
    worker_wait: float = 60.0
    prefill_wait: float = 30.0
    max_worker_deaths: int = 3
    routing: Routing = "cache-aware"
    local_prefill_tokens: int = 512
    cache_index_pages: int = 1_000_000


class Dispatcher:
    """Report events with the public methods, then carry out what `take_actions` returns.

    Workers are named by their HTTP address. Call `tick` several times a heartbeat.
    """

    def __init__(self, policy: DispatchSettings, random: Random, now: float) -> None:
        self.index = CacheIndex(policy.cache_index_pages)
        self.fleet = Fleet(min(policy.prefill_wait, policy.worker_wait), self.index)
        self._policy = RoutingPolicy(
            self.fleet, policy.routing, policy.local_prefill_tokens, random
        )
        self.queue = RequestQueue(self.fleet, self._policy)
        self._random = random
        self._actions: list[Action] = []
        self._attempts = Attempts(random, self._actions)
        self._placement = Placer(
            self.queue, self._attempts, self._actions, policy.worker_wait, policy.max_worker_deaths
        )
        self._health = Health(
            self.fleet, self.queue, self._attempts, self._placement, self._actions
        )
        self._last_tick = now
        self._clock = 0.0
        """Seconds for which this router has been running. Time that it spent frozen is left out,
        because it neither asked nor listened then."""

    def take_actions(self) -> list[Action]:
        if self._placement.may_start:
            self._placement.start_queued(self._clock)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def submit(self, sequence: RoutedSequence) -> None:
        sequence.arrive(self._clock)
        self._placement.submit(sequence)

    def cancel(self, sequence: RoutedSequence) -> None:
        """Nobody wants more of this sequence. It may have ended already."""
        self._placement.end(sequence)

    def join(self, address: str, info: WorkerInfo) -> None:
        """A link to this worker was opened. It gets work once it has answered over that link."""
        self._health.ping(self.fleet.add(address, info, self._clock))

    def disconnected(self, address: str) -> None:
        if worker := self.fleet.workers.get(address):
            self._health.lose(worker, "worker_died", "closed its connection")

    def retire(self, address: str, retired: bool = True) -> None:
        """Give the worker nothing new, and let it go once its attempts have ended."""
        if worker := self.fleet.workers.get(address):
            self.fleet.retire(worker, retired)

    def receive(self, address: str, message: ToRouter) -> None:
        worker = self.fleet.workers.get(address)
        if worker is None:
            return
        worker.heard_at = self._clock
        worker.unanswered.clear()
        if isinstance(message, Tokens):
            self._on_tokens(worker, message)
        elif isinstance(message, Pong):
            self._on_pong(worker, message)
        elif isinstance(message, Failed):
            self._on_failed(worker, message)
        elif isinstance(message, CacheChanges) and self._policy.follows(worker):
            self.index.apply(worker.cache, message)
            self._repair_index(worker)

    def tick(self, now: float) -> None:
        self._clock += min(now - self._last_tick, MAX_TICK_SECONDS)
        self._last_tick = now
        self._health.tick(self._clock)
        self._placement.may_start = True

    def is_current(self, attempt: Attempt) -> bool:
        """The attempt check: whatever arrives for an earlier plan is ignored."""
        return attempt.id == attempt.sequence.current

    # Messages from workers

    def _on_tokens(self, worker: Worker, message: Tokens) -> None:
        tokens, finished, logprobs = message.tokens, message.finished, message.logprobs
        if not len(message.attempts) == len(message.positions) == len(tokens):
            detail = "sent columns of unequal length"
            return self._health.report("malformed_message", worker, detail)
        scores = [each for scored in logprobs.values() for each in (scored, *(scored.prompt or ()))]
        alternatives = [token for scored in scores for token in scored.top_tokens]
        if max(tokens + alternatives, default=0) >= worker.info.vocab_size:
            detail = "sent a token outside the vocabulary"
            return self._health.report("malformed_message", worker, detail)
        rows = zip(message.attempts, message.positions, tokens, strict=True)
        for row, (attempt_id, position, token) in enumerate(rows):
            attempt = self._attempts.by_id.get(attempt_id)
            if attempt is None or not self.is_current(attempt):
                continue
            if worker is not attempt.decode and worker is not attempt.prefill:
                continue
            if attempt_id in worker.unproven:
                self._on_early_token(worker, attempt, position)
            if attempt.forks and worker is attempt.prefill:
                continue  # This token must not end a hand-off that other choices wait for.
            # A prefill worker that hands off has no say in where the sequence ends.
            finish = finished.get(row) if worker is (attempt.decode or worker) else None
            if finish:
                worker.release(attempt)
            if position == 0 and not attempt.sequence.output:
                sequence = attempt.sequence
                sequence.cached_tokens = min(message.cached.get(row, 0), len(sequence.prompt))
            self._on_token(attempt, position, token, logprobs.get(row), finish)

    def _on_early_token(self, worker: Worker, attempt: Attempt, position: int) -> None:
        attempt.moved_at = self._clock
        if worker is attempt.decode:
            attempt.on_decode = True
            if attempt.prefill:
                attempt.prefill.release(attempt)
            if position > attempt.start:
                blame.clear(attempt.sequence)
        if worker is attempt.prefill or position > attempt.start:
            worker.prove(attempt)
        self._placement.may_start = True

    def _on_token(
        self,
        attempt: Attempt,
        position: int,
        token: int,
        logprobs: Logprobs | None,
        finish: FinishReason | None,
    ) -> None:
        sequence = attempt.sequence
        output = sequence.output
        if position == len(output):
            output.append(token)
            if token in sequence.sampling.stop_token_ids:
                finish = "stop"
            elif position + 1 >= attempt.limit:
                finish = "length"
            if finish == "length" and self._fits_elsewhere(sequence, attempt):
                self._actions.append(Emit(sequence, token, logprobs, None))
                return self._placement.replan(attempt, "outgrown")
            self._actions.append(Emit(sequence, token, logprobs, finish))
        elif position > len(output):
            return self._placement.replan(attempt, "gap")
        elif output[position] != token:
            return self._placement.replan(attempt, "diverged")
        elif finish:
            self._actions.append(Emit(sequence, None, None, finish))
        if finish:
            self._placement.end(sequence)

    def _fits_elsewhere(self, sequence: RoutedSequence, attempt: Attempt) -> bool:
        """Whether it has filled its worker's pool, and another worker's is larger."""
        return attempt.limit <= len(sequence.output) < sequence.max_new_tokens and any(
            worker.fits(sequence)
            for worker in self.fleet.finishing_snapshot.serving("decode", sequence.model)
        )

    def _on_pong(self, worker: Worker, pong: Pong) -> None:
        if pong.instance != worker.info.instance:
            return self._health.lose(worker, "worker_restarted", "was restarted")
        if self._policy.follows(worker):
            self.index.hear_of(worker.cache, pong.cache_serial)
            self._repair_index(worker)
        self._health.on_pong(worker, pong, self._clock)

    def _repair_index(self, worker: Worker) -> None:
        if self.index.take_repair(worker.cache, self._clock):
            self._actions.append(Send(worker.address, ListCache()))

    def _on_failed(self, worker: Worker, failed: Failed) -> None:
        attempt = self._attempts.by_id.get(failed.attempt)
        if attempt is None or not self.is_current(attempt) or attempt.id not in worker.attempts:
            return
        if failed.cause is Cause.LOST and any(
            other.transfer_failed and not other.over for other in attempt.forks
        ):
            return  # It moves with that one.
        if failed.cause is Cause.SICK:
            return self._health.on_sick(worker, f"is sick: {failed.detail!r}")
        worker.release(attempt)
        if failed.cause is Cause.REJECTED:
            self._placement.abort(attempt.sequence, "rejected", failed.detail)
        elif failed.cause is Cause.DRAINING:
            self.fleet.set_state(worker, "draining")
            self._placement.replan(attempt, "draining")
        elif failed.cause is Cause.BUSY:
            worker.busy_until = self._clock + BUSY_SECONDS * self._random.random()
            self._placement.replan(attempt, "busy")
        elif failed.cause is Cause.PREEMPTED:
            self._placement.replan(attempt, "preempted")
        elif failed.cause is Cause.UNCACHED and attempt.local_tail:
            for member in attempt.forks or [attempt]:
                member.sequence.tail_refused = True
            self._placement.replan(attempt, "uncached")
        elif failed.cause is Cause.TRANSFER and attempt.prefill and attempt.decode:
            self._avoid(attempt.prefill, attempt.decode, failed.detail)
            self._on_transfer_failed(attempt, attempt.prefill)
        else:
            attempt.sequence.failed_handoffs += 1
            self._placement.replan(attempt, "lost")

    def _on_transfer_failed(self, attempt: Attempt, prefill: Worker) -> None:
        attempt.sequence.failed_handoffs += 1
        if attempt.id not in prefill.unproven:
            return self._placement.replan(attempt, "transfer")
        # This prompt may just have killed the prefill worker, whose loss is noticed a moment later.
        # To be blamed for that, the attempt stays until the worker shows that it has outlived it.
        attempt.transfer_failed = True
        self._actions.append(Send(prefill.address, Cancel(attempt.id)))
        self._health.ping(prefill)

    def _avoid(self, prefill: Worker, decode: Worker, why: str) -> None:
        if self.fleet.can_pair(prefill, decode):
            detail = (
                f"cannot pull KV pages from prefill worker {prefill.address}, which advertises "
                f"{prefill.message_address}: {why!r}. The pair is avoided for "
                f"{AVOID_PAIR_SECONDS:g} s; check the network and --advertise-host"
            )
            self._health.report("transfer_failed", decode, detail)
            self.fleet.avoid(prefill, decode, self._clock)
