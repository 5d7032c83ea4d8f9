"""The life of a sequence in the router: queued, sent to workers, moved after a fault, and ended.

Each time that a sequence is sent to workers is an *attempt*. A token counts only if it is the next
one of the current attempt, so a sequence can be moved at any moment without a wrong token.
"""

import math
from dataclasses import dataclass
from random import Random

from common.wire import messages as wire
from common.wire.info import WorkerInfo
from router.core import poison
from router.core.actions import (
    Abort,
    AbortAll,
    AbortReason,
    Action,
    Emit,
    Incident,
    Planned,
    ReplanCause,
    Replanned,
    Send,
)
from router.core.first_tokens import FirstTokens
from router.core.fleet import AVOID_PAIR_SECONDS, Fleet
from router.core.health import Health
from router.core.index import CacheIndex
from router.core.placement import Placement
from router.core.policy import Routing, make_policy
from router.core.queue import RequestQueue
from router.core.sequence import RoutedSequence
from router.core.worker import Attempt, AttemptLoad, Worker

MAX_TICK_SECONDS = 1.0
BUSY_SECONDS = 0.5
"""The longest wait before a worker that has refused a suspect (see `poison`) is sent another.
The wait is random, so that routers take turns."""


@dataclass(frozen=True)
class DispatchSettings:
    """`RouterSettings` describes each of these."""

    worker_wait: float = 60.0
    prefill_wait: float = 30.0
    max_worker_deaths: int = 3
    routing: Routing = "adaptive"
    local_prefill_tokens: int = 512
    cache_index_pages: int = 1_000_000
    ttft_target: float = 0.0
    """In seconds. 0: none."""


class Dispatcher:
    """Report events with the public methods, then carry out what `take_actions` returns.

    Workers are named by their HTTP address. Call `tick` several times a heartbeat.
    """

    def __init__(self, settings: DispatchSettings, random: Random, now: float) -> None:
        self._settings, self._random = settings, random
        self.index = CacheIndex(settings.cache_index_pages)
        self.fleet = Fleet(min(settings.prefill_wait, settings.worker_wait), self.index)
        self._policy = make_policy(
            settings.routing,
            self.fleet,
            settings.local_prefill_tokens,
            random,
            settings.ttft_target,
        )
        self.queue = RequestQueue(self.fleet, self._policy)
        self._actions: list[Action] = []
        self._first_tokens = FirstTokens(settings.ttft_target, self._actions)
        self._attempts: dict[int, Attempt] = {}
        """By id, every attempt of a sequence that has not ended."""
        self._health = Health(
            self.fleet,
            self.queue,
            self._attempts,
            self._actions,
            self._replan,
            self._review_stranded,
        )
        self._may_start = False
        """Whether something has happened that could let a queued sequence start."""
        self._last_tick = now
        self._clock = 0.0
        """Seconds for which this router has been running. Time that it spent frozen is left out,
        so that it does not blame workers for its own silence."""

    def take_actions(self) -> list[Action]:
        if self._may_start:
            self._may_start = False
            for sequence, placement in self.queue.take_startable(self._clock):
                self._start(sequence, placement)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def submit(self, sequence: RoutedSequence) -> None:
        sequence.arrive(self._clock)
        self.fleet.adapters.opened(sequence)
        self.queue.add(sequence)
        self._may_start = True

    def end(self, sequence: RoutedSequence) -> None:
        """Forget a sequence that has finished, failed or been cancelled. Safe to repeat."""
        self._withdraw(sequence)
        self.fleet.adapters.closed(sequence)
        self._first_tokens.held.pop(sequence, None)
        sequence.forks, sequence.batch = [], []
        while sequence.attempts:
            del self._attempts[sequence.attempts.pop()]

    def join(self, address: str, info: WorkerInfo) -> None:
        """A link to this worker was opened. It gets work once it has answered over that link."""
        self._health.ping(self.fleet.add(address, info, self._clock))

    def disconnected(self, address: str) -> None:
        if worker := self.fleet.workers.get(address):
            self._health.lose(worker, "worker_died", "closed its connection")

    def receive(self, address: str, message: wire.ToRouter) -> None:
        worker = self.fleet.workers.get(address)
        if worker is None:
            return
        worker.heard_at = self._clock
        worker.unanswered.clear()
        if isinstance(message, wire.Tokens):
            self._on_tokens(worker, message)
        elif isinstance(message, wire.Pong):
            self._on_pong(worker, message)
        elif isinstance(message, wire.Activations):
            self._on_activations(worker, message)
        elif isinstance(message, wire.Failed):
            self._on_failed(worker, message)
        elif isinstance(message, wire.CacheChanges) and self._policy.follows(worker):
            self.index.apply(worker.cache, message)
            self._repair_index(worker)
        elif isinstance(message, wire.StoreChanges):
            worker.store = message.store
            self.fleet.store.apply(message)

    def tick(self, now: float) -> None:
        self._clock += min(now - self._last_tick, MAX_TICK_SECONDS)
        self._last_tick = now
        self._health.tick(self._clock)
        self._first_tokens.tick(self._clock)
        self._may_start = True

    def is_current(self, attempt: Attempt) -> bool:
        """Whatever arrives for an earlier attempt is ignored."""
        return attempt.id == attempt.sequence.current

    # Starting, moving and ending sequences

    def _start(self, sequence: RoutedSequence, placement: Placement) -> None:
        """Send each worker its order. Queued forks go along, and share the prefill."""
        prefill, decode, tail = placement.prefill, placement.decode, placement.tail
        attempt = self._open_attempt(sequence, placement)
        job = sequence.job(attempt.id, poison.is_suspect(sequence), self._clock)
        if job.suspect:
            for worker in placement.workers:
                worker.trial, worker.trial_taken = attempt.id, False
        if prefill:
            order = wire.Prefill(job, handoff=decode is not None)
            self._actions.append(Send(prefill.address, order))
        if decode:
            decode_only = Placement(None, decode, tail, {decode: AttemptLoad()})
            others = [self._open_attempt(s, decode_only) for s in self.queue.take_forks(sequence)]
            together = [attempt, *others] if others else []
            for member in together:
                member.forks = together
            forks = [wire.Fork(other.id, other.sequence.sampling.seed) for other in others]
            source = prefill.message_address if prefill else None
            in_slack = placement.in_slack or (self._settings.ttft_target > 0 and not job.output)
            generate = wire.Generate(job, source, forks, tail, in_slack=in_slack)
            self._actions.append(Send(decode.address, generate))
        self._actions.append(Planned(placement.route, list(attempt.forks or [attempt])))

    def _open_attempt(self, sequence: RoutedSequence, placement: Placement) -> Attempt:
        prefill, decode, limit = placement.prefill, placement.decode, sequence.max_new_tokens
        if decode:
            limit = min(limit, decode.info.longest_sequence - len(sequence.prompt))
        number, start = self._random.getrandbits(63), len(sequence.output)
        attempt = Attempt(number, sequence, prefill, decode, start, limit, self._clock)
        attempt.local_tail = placement.tail is not None
        self._attempts[attempt.id] = attempt
        sequence.attempts.append(attempt.id)
        sequence.current = attempt.id
        for worker, load in placement.loads.items():
            worker.assign(attempt, load, self._clock)
        return attempt

    def _replan(self, attempt: Attempt, cause: ReplanCause) -> None:
        """Failover: take the attempt back from its workers, and queue its sequence again.

        Forks without a token from decode move together, so that they share a prefill again.
        """
        for member in reversed(_waiting_together(attempt)):
            if not member.over:
                self._requeue(member, cause)

    def _requeue(self, attempt: Attempt, cause: ReplanCause) -> None:
        sequence = attempt.sequence
        if poison.lone_deaths(sequence) >= self._settings.max_worker_deaths:
            detail = f"{sequence.deaths} workers in a row failed while computing this request"
            incident = Incident("poison_request", f"gave up a request: {detail}", sequence)
            self._actions.append(incident)
            return self._abort(sequence, "poison", f"{detail}, so it is not tried again")
        self._withdraw(sequence)
        self._actions.append(Replanned(cause, attempt))
        self.queue.add(sequence)

    def _review_stranded(self) -> None:
        """Fail the sequences that have waited too long for a worker, or can never get one."""
        wait = self._settings.worker_wait
        for sequence in self.queue.review_stranded(since := self._clock - wait):
            if self.fleet.paused_at.get(sequence.model.name, -math.inf) >= since:
                continue
            detail = f"no worker that can serve this request came within {wait:g} s"
            if not self.fleet.snapshot.decoders_by_name.get(sequence.model.name):
                detail += f": {self.fleet.why_no_decoder(sequence.model.name)}"
            elif sequence.adapter:
                detail += ": it needs a decode worker that has its adapter. See GET /workers"
            self._abort(sequence, "unavailable", detail)
        for sequence in self.queue.orphans():
            if not self.fleet.is_ending(sequence.model):  # It has just moved, with another choice.
                continue
            if sequence.model in self.fleet.replaced_in_pause:
                if successor := self.fleet.successor(sequence.model):
                    sequence.go_on_under(successor)
                continue
            detail = (
                f"this answer began under weight version {sequence.model.version!r}, whose last "
                "worker was aborted or lost in an update: send the request again"
            )
            self._abort(sequence, "weights_replaced", detail)
        self._may_start = True

    def _abort(self, sequence: RoutedSequence, reason: AbortReason, detail: str) -> None:
        self._first_tokens.release(sequence)
        self.end(sequence)
        self._actions.append(Abort(sequence, reason, detail))

    def _withdraw(self, sequence: RoutedSequence) -> None:
        """Take the sequence out of the queue, or cancel its current attempt."""
        if sequence.current is None:
            return self.queue.remove(sequence)
        attempt, sequence.current = self._attempts[sequence.current], None
        for worker in attempt.workers:
            if worker.release(attempt):
                self._actions.append(Send(worker.address, wire.Cancel(attempt.id)))
        self._may_start = True

    # Messages from workers

    def _on_tokens(self, worker: Worker, message: wire.Tokens) -> None:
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
        unproven = worker.unproven
        for row, (attempt_id, position, token) in enumerate(rows):
            attempt = self._attempts.get(attempt_id)
            if attempt is None or not self.is_current(attempt):
                continue
            if worker is not attempt.decode and worker is not attempt.prefill:
                continue
            recording = attempt.sequence.recording
            if recording and recording.end < len(attempt.sequence.prompt) + position:
                self._on_ahead(worker, attempt, message.select([row]))
                continue
            if attempt_id in unproven:
                self._on_early_token(worker, attempt, position)
            if attempt.forks and worker is attempt.prefill:
                # If this token ended the sequence, that would cancel its forks' hand-off.
                continue
            # In a hand-off, only the decode worker says where the sequence ends.
            finish = finished.get(row) if worker is (attempt.decode or worker) else None
            if finish:
                worker.release(attempt)
            if position == 0 and not attempt.sequence.output:
                sequence = attempt.sequence
                sequence.cached_tokens = min(message.cached.get(row, 0), len(sequence.prompt))
            self._on_token(attempt, position, token, logprobs.get(row), finish)

    def _on_activations(self, worker: Worker, message: wire.Activations) -> None:
        for span in message.spans:
            attempt = self._attempts.get(span.attempt)
            if not attempt or attempt.over or not (recording := attempt.sequence.recording):
                continue
            if span.start > recording.end:
                self._on_ahead(worker, attempt, wire.Activations([span]))
                continue
            recording.add(span)
            if excess := recording.excess(len(attempt.sequence.all_choices)):
                self._abort(attempt.sequence, "rejected", excess)
            elif attempt.early and attempt.decode and recording.end >= attempt.sequence.length:
                early, attempt.early = attempt.early, ()
                for each in early:
                    self.receive(attempt.decode.address, each)

    def _on_ahead(
        self, worker: Worker, attempt: Attempt, message: wire.Activations | wire.Tokens
    ) -> None:
        """Earlier activations are missing. They are lost, unless they come over another link."""
        if worker is attempt.decode and attempt.prefill and not attempt.on_decode:
            attempt.early += (message,)
        else:
            self._replan(attempt, "gap")

    def _on_early_token(self, worker: Worker, attempt: Attempt, position: int) -> None:
        """A decode worker's first token may only repeat prefill's. Its second shows that it has
        computed the sequence itself."""
        attempt.moved_at = self._clock
        if worker is attempt.decode:
            attempt.on_decode = True
            if attempt.prefill:
                attempt.prefill.release(attempt)
            if position > attempt.start:
                poison.clear(attempt.sequence)
        if worker is attempt.prefill or position > attempt.start:
            worker.prove(attempt)
        self._may_start = True

    def _on_token(
        self,
        attempt: Attempt,
        position: int,
        token: int,
        logprobs: wire.Logprobs | None,
        finish: wire.FinishReason | None,
    ) -> None:
        sequence = attempt.sequence
        output = sequence.output
        if len(output) == 1 and (position or finish):
            self._first_tokens.release(sequence)
        if position == len(output):
            output.append(token)
            if token in sequence.sampling.stop_token_ids:
                finish = "stop"
            elif position + 1 >= attempt.limit:
                finish = "length"
            if finish == "length" and self._fits_elsewhere(sequence, attempt):
                self._actions.append(Emit(sequence, token, logprobs, None))
                return self._replan(attempt, "outgrown")
            if not position and not finish and attempt.prefill and not sequence.recording:
                return self._first_tokens.hold(Emit(sequence, token, logprobs, None), self._clock)
            self._actions.append(Emit(sequence, token, logprobs, finish))
        elif position > len(output):
            return self._replan(attempt, "gap")
        elif output[position] != token:
            return self._replan(attempt, "diverged")
        elif finish:
            self._actions.append(Emit(sequence, None, None, finish))
        if finish:
            self.end(sequence)

    def _fits_elsewhere(self, sequence: RoutedSequence, attempt: Attempt) -> bool:
        """Whether it has filled its worker's pool, and another worker's is larger."""
        return attempt.limit <= len(sequence.output) < sequence.max_new_tokens and any(
            worker.fits(sequence)
            for worker in self.fleet.snapshot.finishing.serving("decode", sequence.model)
        )

    def _on_pong(self, worker: Worker, pong: wire.Pong) -> None:
        if pong.instance != worker.info.instance:
            return self._health.lose(worker, "worker_restarted", "was restarted")
        if self._policy.follows(worker):
            self.index.hear_of(worker.cache, pong.cache_serial)
            self._repair_index(worker)
        self._health.on_pong(worker, pong, self._clock)
        if pong.aborts:
            self._first_tokens.release_all()
            self._actions.append(AbortAll(worker.model.name))

    def _repair_index(self, worker: Worker) -> None:
        if self.index.take_repair(worker.cache, self._clock):
            self._actions.append(Send(worker.address, wire.ListCache()))

    def _on_failed(self, worker: Worker, failed: wire.Failed) -> None:
        attempt = self._attempts.get(failed.attempt)
        if attempt is None or not self.is_current(attempt) or attempt.id not in worker.attempts:
            return
        if failed.cause is wire.Cause.LOST and any(
            other.transfer_failed and not other.over for other in attempt.forks
        ):
            return  # It will be queued again together with the fork whose transfer failed.
        if failed.cause is wire.Cause.SICK:
            return self._health.on_sick(worker, f"is sick: {failed.detail!r}")
        worker.release(attempt)
        if failed.cause is wire.Cause.REJECTED:
            # Forks that wait for the same prompt would otherwise be lost, and tried again.
            for member in _waiting_together(attempt):
                if member is attempt or not member.over:
                    self._abort(member.sequence, "rejected", failed.detail)
        elif failed.cause is wire.Cause.DRAINING:
            self.fleet.set_state(worker, "draining")
            self._replan(attempt, "draining")
        elif failed.cause is wire.Cause.PAUSED:
            self.fleet.set_state(worker, "paused")
            self._replan(attempt, "paused")
        elif failed.cause is wire.Cause.BUSY:
            worker.busy_until = self._clock + BUSY_SECONDS * self._random.random()
            self._replan(attempt, "busy")
        elif failed.cause is wire.Cause.PREEMPTED:
            self._replan(attempt, "preempted")
        elif failed.cause is wire.Cause.UNCACHED and attempt.local_tail:
            for member in attempt.forks or [attempt]:
                member.sequence.tail_refused = True
            self._replan(attempt, "uncached")
        elif failed.cause is wire.Cause.TRANSFER and attempt.prefill and attempt.decode:
            self._avoid(attempt.prefill, attempt.decode, failed.detail)
            self._on_transfer_failed(attempt, attempt.prefill)
        else:
            attempt.sequence.failed_handoffs += 1
            self._replan(attempt, "lost")

    def _on_transfer_failed(self, attempt: Attempt, prefill: Worker) -> None:
        attempt.sequence.failed_handoffs += 1
        if attempt.id not in prefill.unproven:
            return self._replan(attempt, "transfer")
        # This prompt may have killed the prefill worker, which would be noticed only later. So the
        # attempt stays open, and can be blamed, until that worker answers a Ping.
        attempt.transfer_failed = True
        self._actions.append(Send(prefill.address, wire.Cancel(attempt.id)))
        self._health.ping(prefill)

    def _avoid(self, prefill: Worker, decode: Worker, why: str) -> None:
        if self.fleet.snapshot.can_pair(prefill, decode):
            detail = (
                f"cannot pull KV pages from prefill worker {prefill.address}, which advertises "
                f"{prefill.message_address}: {why!r}. The pair is avoided for "
                f"{AVOID_PAIR_SECONDS:g} s; check the network and --advertise-host"
            )
            self._health.report("transfer_failed", decode, detail)
            self.fleet.avoid(prefill, decode, self._clock)


def _waiting_together(attempt: Attempt) -> list[Attempt]:
    """It and its forks, as far as they have no token from decode."""
    together = [] if attempt.on_decode else [a for a in attempt.forks if not a.on_decode]
    return together or [attempt]
