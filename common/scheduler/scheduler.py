"""The engine's decisions, without I/O: receive, schedule, settle.

Two steps run at a time: the next is scheduled and launched while the device works on the one
before, whose tokens it refers to without knowing them.
"""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from common.kvcache.pages import PagePool, release_all
from common.scheduler.batch import Batch
from common.scheduler.orders import check, enroll
from common.scheduler.policy import Rejected, RoleScheduler
from common.scheduler.requests import RequestTable
from common.scheduler.reuse import publish
from common.scheduler.sequence import Sequence
from common.step import BAD_TOKEN, BatchLimits, LayersDone, Step, StepResult
from common.wire.messages import (
    SILENCE_SECONDS,
    CacheChanges,
    Cancel,
    Cause,
    Generate,
    ListCache,
    Message,
    Ping,
    Pong,
    Prefill,
    State,
)
from common.worker.lifecycle import Conflict, Drain, Pause, Update
from common.worker.routers import Routers

log = logging.getLogger(__name__)

STEPS_IN_FLIGHT = 2

Equip = Callable[[list[Sequence], Callable[[str | None, float], None]], None]
"""Gives sequences their guides, and later calls back with what went wrong, if anything, and the
time."""


class Engine:
    def __init__(
        self,
        instance: int,
        limits: BatchLimits,
        pool: PagePool,
        requests: RequestTable,
        policy: RoleScheduler,
        step_timeout: float,
        equip: Equip | None = None,
    ) -> None:
        self._equip = equip
        self.instance, self.limits, self.step_timeout = instance, limits, step_timeout
        self.pool, self.requests, self.policy = pool, requests, policy
        self.running: deque[Batch] = deque()
        self.fault: str | None = None
        """Why the worker is sick, if it is."""
        self._broken = False
        """Whether it has stopped computing."""
        self.curable = False
        """Whether it has stopped for a fault that other weights may cure."""
        self._drain: Drain | None = None
        self.update: Update | None = None
        self.pause: Pause | None = None
        self.weights_id = ""
        """If set, orders that are meant for other weights are refused."""
        self._earlier_counters: dict[str, float] = {}
        """Of the roles that it has left, if any."""
        self._routers = Routers()
        self._step_began = 0.0
        self._steps = self._step_tokens = self._prefill_tokens = self._generated_tokens = 0
        self._step_seconds, self._step_context = 0.0, 0

    @property
    def state(self) -> State:
        draining = self._drain or (self.update and self.update.refuses)
        return "sick" if self.fault else "draining" if draining else "ready"

    @property
    def drained(self) -> bool:
        """Whether the process should exit now."""
        return self.exiting and not self.requests.sequences

    @property
    def exiting(self) -> bool:
        return self._drain is not None and self._drain.exits

    @property
    def routers_are_back(self) -> bool:
        """Since the last update. Until then, one could not move a stream here in the next."""
        return self._routers.are_back

    def patience(self, now: float, longest: float) -> float:
        """How long the loop may wait for an event before it schedules again."""
        resume_at = self.policy.resume_at
        if resume_at is None or resume_at < now:
            return longest
        return min(longest, resume_at - now)

    def stats(self) -> dict[str, float]:
        computing = sum(batch.prompt_tokens for batch in list(self.running))
        return {
            "kv_tokens_total": self.pool.tokens_total,
            "kv_tokens_used": self.pool.tokens_used,
            "requests_active": len(self.requests.sequences),
            "queued_prompt_tokens": self.policy.unscheduled_tokens() + computing,
            "prefill_tokens": self._prefill_tokens,
            "generated_tokens": self._generated_tokens,
            "kv_bytes_received": 0,
            "retractions": 0,
            "steps": self._steps,
            "step_seconds": self._step_seconds,
            **self.pool.cache_stats(),
            **self._earlier_counters,
        } | self.policy.counters()

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        match message:
            case Prefill() | Generate():
                self._add(message, peer, now)
            case Cancel():
                if sequence := self.requests.sequences.get(message.attempt):
                    self.policy.remove(sequence)
                else:  # It may have overtaken the order.
                    self.requests.bar(message.attempt)
            case Ping():
                self._pinged(peer, message, now)
            case ListCache():
                self._share_cache_changes()
                cache, nothing = self.pool.cache, CacheChanges(0, [], [], whole=True)
                self.requests.send(peer, cache.journal.listing() if cache else nothing)
            case _:
                self.policy.receive(peer, message, now)

    def schedule(self, now: float) -> Step | None:
        """The next step to launch, if there is work and room for one."""
        self._share_cache_changes()
        if self.update:
            self._assign_if_idle(self.update)
        elif self._drain and self._drain.successor:
            self._switch_if_idle(*self._drain.successor)
        if self.pause and self.pause.holds_steps_back(self.pool, not self.running):
            return None
        if len(self.running) >= STEPS_IN_FLIGHT or self._broken:
            return None
        batch = Batch(self.limits, self.pool.page_size)
        self.policy.schedule(batch, not self.running, now)
        if not batch.sequences:
            return None
        if not self.running:
            self._step_began = now
        self.running.append(batch)
        return batch.step

    def report(self, event: LayersDone | StepResult, now: float) -> None:
        """Take the device's news of the oldest running step."""
        if isinstance(event, LayersDone):
            self.policy.computed(self.running[0], event.layers, now)
            return
        batch = self.running.popleft()
        if BAD_TOKEN in event.tokens:
            self.break_down("the model's logits are not numbers", curable=True)
        else:
            self._settle(batch, event, now)
        release_all(batch.block_tables)

    def tick(self, now: float) -> None:
        cutoff = now - SILENCE_SECONDS
        self._routers.forget_silent(cutoff)
        for sequence in [s for s in self.requests.sequences.values() if s.listed_at < cutoff]:
            if not sequence.ended:  # A fork ends with the sequence that it waits for.
                self.policy.remove(sequence)
        self.requests.tick(now)
        self.policy.tick(now)
        deadlines = [duty.deadline for duty in (self._drain, self.update) if duty]
        if any(deadline is not None and now >= deadline for deadline in deadlines):
            self._hand_back(list(self.requests.sequences.values()))
        if not self._broken:
            stuck = self.running and now - self._step_began > self.step_timeout
            self._set_fault(
                "a step has outlasted --step-timeout" if stuck else self.policy.fault(now)
            )

    def drain(self, deadline: float) -> None:
        """Take no more requests, hand back those that have not ended by `deadline`, and exit."""
        if not self.exiting:
            self.set_duty(Drain(deadline, exits=True))

    def set_duty(self, drain: Drain | None) -> None:
        """None takes requests again, in the present role."""
        if self.exiting:
            raise Conflict("the worker is shutting down")
        self._drain = drain
        self._announce()
        if drain:
            self._hand_back(self.policy.unstarted())

    def set_update(self, update: Update | None) -> None:
        self.update = update
        self._announce()
        if update and update.refuses:
            self._hand_back(self.policy.unstarted())

    def set_pause(self, pause: Pause | None) -> None:
        if self.pause and self.pause.block_table:
            self.pause.block_table.release()
        self.pause = pause

    def renew(self, instance: int, weights_id: str, weight_version: str) -> None:
        """The weights have changed. Routers take the worker for a new one, and connect again."""
        self.pool.flush()
        if self.pool.cache:
            self.pool.cache.weight_version = weight_version
        self.weights_id, self.instance = weights_id, instance
        self.set_update(None)
        self._routers.expect_anew()

    def flush_cache(self) -> None:
        self.pool.flush()
        self._share_cache_changes()

    def break_down(self, fault: str, curable: bool = False) -> None:
        """Stop computing. The process stays, so that its probes can say why."""
        if not self._broken or (self.curable and not curable):
            self._broken, self.curable = True, curable
            self._set_fault(fault)

    def cure(self) -> None:
        """New weights have passed their trial."""
        if self.curable:
            self._broken = self.curable = False
            self._set_fault(None)

    def _pinged(self, router: bytes, ping: Ping, now: float) -> None:
        # A former one connects again when it sees the new instance.
        if not self._routers.is_former(router):
            self._routers.heard(router, now)
            if self.update and ping.lets_go == self.update.serial:
                self.update.released_by.add(router)
            for attempt in ping.attempts:
                if sequence := self.requests.sequences.get(attempt):
                    # A router that has reconnected comes under a new identity.
                    sequence.router, sequence.listed_at = router, now
        self._pong(router)

    def _add(self, order: Prefill | Generate, router: bytes, now: float) -> None:
        if self.requests.knows(order.job.attempt):
            return
        sequence = enroll(self.requests, order, router, now)
        if self.state != "ready":
            return self._refuse(sequence, *self._unavailable())
        if isinstance(order, Prefill) != (self.policy.role == "prefill"):
            # Meant for the worker that was at this address before a switch or a restart.
            return self._refuse(sequence, Cause.DRAINING, f"this is a {self.policy.role} worker")
        if self.weights_id and order.job.weights != self.weights_id:
            return self._refuse(sequence, Cause.DRAINING, "the weights have been updated")
        if sequence.suspect and self._tries_suspect_of_another(router):
            return self._refuse(sequence, Cause.BUSY, "another suspect is being tried")
        try:
            check(sequence, self.limits, self.pool.tokens_total, bool(self._equip))
        except Rejected as rejection:
            return self._refuse(sequence, Cause.REJECTED, str(rejection))
        if self._equip and sequence.sampling.processes_logits:
            self._equip(sequence.with_forks, partial(self._queue, sequence, order))
        else:
            self._queue(sequence, order, None, now)
        if sequence.suspect and not sequence.ended:
            self._pong(router)

    def _queue(
        self, sequence: Sequence, order: Prefill | Generate, problem: str | None, now: float
    ) -> None:
        if sequence.ended:
            return
        if problem is not None:
            return self._refuse(sequence, Cause.REJECTED, problem)
        try:
            self.policy.add(sequence, order, now)
        except Rejected as rejection:
            self._refuse(sequence, Cause.REJECTED, str(rejection))

    def _refuse(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        """End a sequence that the policy has not taken, and its forks."""
        for member in sequence.with_forks:
            self.requests.report(member, cause, detail)
            self.requests.end(member)

    def _tries_suspect_of_another(self, router: bytes) -> bool:
        """Each router keeps its own suspects apart, but knows nothing of the others'."""
        return any(s.suspect and s.router != router for s in self.requests.sequences.values())

    def _settle(self, batch: Batch, result: StepResult, now: float) -> None:
        self._steps += 1
        self._step_tokens += len(batch.step.tokens)
        self._step_context += batch.step.context
        self._step_seconds += now - self._step_began
        self._step_began = now
        self._prefill_tokens += batch.prompt_tokens
        for sample, failure in result.failures.items():
            if batch.is_current(row := batch.step.samples[sample]):
                self.requests.report(batch.sequences[row], Cause.REJECTED, failure)
                self.policy.remove(batch.sequences[row])
        step = batch.step
        for row in filter(batch.is_current, range(step.decodes, len(step.starts))):
            publish(self.pool, batch.sequences[row], step.starts[row] + step.counts[row])
        batch.keep_prompt_scores(result)
        samples = batch.current_samples(result)
        self._generated_tokens += len(samples.tokens)
        self.requests.observer.stepped(len(samples.tokens) if step.drafts else step.decodes)
        self.policy.sampled(samples)
        self.policy.computed(batch, None, now)

    def _assign_if_idle(self, update: Update) -> None:
        """Steps, leases, reads and copies to or from the host all hold pages until they end."""
        if not update.idle or update.assigning or self.requests.sequences or self.pool.tokens_used:
            return
        if update.refuses or update.released_by.issuperset(self._routers):
            update.assigning = True
            self._announce()
            update.idle()

    def _switch_if_idle(self, policy: RoleScheduler, instance: int) -> None:
        """Weights and caches stay. It waits for pages in quarantine, since a role watches them."""
        if self.requests.sequences or self.pool.tokens_used:
            return
        self._earlier_counters = self._earlier_counters | self.policy.counters()
        self.policy = policy
        self.instance = instance  # Last, so that whoever sees it also sees the new role.
        log.info("now a %s worker", policy.role)
        self.set_duty(None)

    def _set_fault(self, fault: str | None) -> None:
        if fault == self.fault:
            return
        self.fault = fault
        log.log(logging.ERROR if fault else logging.INFO, "%s", fault or "healthy again")
        self._announce()
        if fault:
            self._hand_back(list(self.requests.sequences.values()))

    def _hand_back(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            for member in reversed(sequence.with_forks):
                self.requests.report(member, *self._unavailable())
                self.policy.remove(member)

    def _unavailable(self) -> tuple[Cause, str]:
        cause = Cause.SICK if self.fault else Cause.DRAINING
        return cause, self.fault or "the worker is draining"

    def _share_cache_changes(self) -> None:
        if self.pool.cache and (changes := self.pool.cache.journal.take_changes()):
            for router in self._routers:
                self.requests.send(router, changes)

    def _announce(self) -> None:
        for router in self._routers:
            self._pong(router)

    def _pong(self, router: bytes) -> None:
        held = self.requests.sequences
        attempts = [attempt for attempt, sequence in held.items() if sequence.router == router]
        pong = Pong(
            self.instance,
            self.state,
            attempts,
            requests_active=len(held),
            kv_tokens_used=self.pool.tokens_used,
            steps=self._steps,
            step_tokens=self._step_tokens,
            step_seconds=self._step_seconds,
            step_context=self._step_context,
            load=self.policy.load(bool(self.running)),
            cache_serial=self.pool.cache.journal.serial if self.pool.cache else 0,
            update=self.update.serial if self.update else 0,
            closing=bool(self.update and self.update.idle),
        )
        self.requests.send(router, pong)
