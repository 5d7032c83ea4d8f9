"""The scheduler: it receives orders, schedules and launches steps, and settles their results.

It does no I/O. Which sequences go into a step is up to the role: see `prefill_node/scheduler.py`
and `decode_node/scheduler.py`. Two steps are in flight, so that the next is prepared while the
device runs the one before. It refers to that one's tokens by index, without knowing them.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from common.kvcache.pages import PagePool, release_all
from common.scheduler.activations import send_activations
from common.scheduler.adapters import AdapterTable, blame_adapters
from common.scheduler.batch import Batch
from common.scheduler.encoding import add_media
from common.scheduler.prefetch import Prefetcher
from common.scheduler.requests import RequestTable
from common.scheduler.reuse import publish
from common.scheduler.role import Order, Rejected, RoleScheduler
from common.scheduler.sequence import Sequence, Status
from common.scheduler.validation import why_impossible
from common.step import BAD_TOKEN, STEPS_IN_FLIGHT, BatchLimits, LayersDone, Step, StepResult
from common.wire.info import Role
from common.wire.messages import SILENCE_SECONDS, Cancel, Cause, Generate, Message, Prefill

Refusal = tuple[Cause, str]
MakeLogitsStates = Callable[[list[Sequence], Callable[[str | None, float], None]], None]
"""Gives sequences their logits states in the background, since a grammar can take seconds to
compile. Then it calls back with the error, if there was one, and the time."""
_DECODING = Status.LOCAL_PREFILL, Status.DECODE
_OF_BOTH_ROLES = "retractions", "preemptions"
"""These counters are summed, or they would fall with a role switch."""


class BadLogits(Exception):
    """A step's logits were not numbers, so its results were discarded."""


@dataclass(slots=True)
class StepTotals:
    """Sums over all steps that have ended."""

    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    context: int = 0
    prefill_tokens: int = 0
    generated_tokens: int = 0

    def add(self, batch: Batch) -> None:
        self.steps += 1
        self.seconds += batch.seconds
        self.tokens += len(batch.step.tokens)
        self.context += batch.step.context
        self.prefill_tokens += batch.prompt_tokens


class Scheduler:
    def __init__(
        self,
        limits: BatchLimits,
        pool: PagePool,
        requests: RequestTable,
        roles: Mapping[Role, RoleScheduler],
        role: Role,
        make_logits_states: MakeLogitsStates | None,
    ) -> None:
        assert not (limits.whole_prompts and pool.cache), "cached tokens would not be pooled"
        self.limits, self.pool, self.requests = limits, pool, requests
        self.roles, self.role = roles, roles[role]
        self._make_logits_states = make_logits_states
        self.adapters = AdapterTable(limits.max_adapters, requests.sequences)
        self._prefetcher = pool.store and Prefetcher(
            pool, pool.store, lambda: self.role.unscheduled_tokens()
        )
        self.in_flight: deque[Batch] = deque()
        self.step_began = 0.0
        """When the device began the oldest step in flight."""
        self.totals = StepTotals()
        self._has_had_media = self._has_had_records = False
        """Until then, no step is searched for any."""
        self._former_counters: dict[str, float] = {}
        """Those of the other role, if the worker has had it."""

    @property
    def idle(self) -> bool:
        """Steps, leases, reads and copies to or from the host all hold pages until they end."""
        return not self.requests.sequences and not self.pool.tokens_used

    # Receive

    def add(self, order: Order, router: bytes, refusal: Refusal | None, now: float) -> None:
        """Queue the order's sequence. With a `refusal`, only tell the router that."""
        sequence = self.requests.add(order, router, now)
        if refusal:
            return self._refuse(sequence, *refusal)
        if problem := self._why_impossible(sequence):
            return self._refuse(sequence, Cause.REJECTED, problem)
        self._has_had_media |= sequence.media is not None
        self._has_had_records |= sequence.record is not None
        for choice in sequence.with_forks:
            choice.max_length = min(choice.max_length, self.limits.max_length)
        if self._make_logits_states and sequence.sampling.processes_logits:
            self._make_logits_states(sequence.with_forks, partial(self._queue, sequence, order))
        else:
            self._queue(sequence, order, None, now)

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        """Take a cancellation or a hand-off message."""
        if not isinstance(message, Cancel):
            self.role.receive(peer, message, now)
        elif sequence := self.requests.sequences.get(message.attempt):
            self.role.remove(sequence)
        else:  # It may have overtaken the order.
            self.requests.bar(message.attempt)

    # Schedule and launch

    def schedule(self, now: float) -> Step | None:
        """The next step, if there is work and room for one. The caller must launch it."""
        if len(self.in_flight) >= self._most_in_flight():
            return None
        self.adapters.give_slots(now)
        batch = Batch(self.limits, self.pool)
        self.role.schedule(batch, not self.in_flight, now)
        if not batch.sequences:
            return None
        self._add_extras(batch)
        if not self.in_flight:
            self.step_began = now
        self.in_flight.append(batch)
        return batch.step

    # Settle

    def settle(self, event: LayersDone | StepResult, now: float) -> None:
        """Take the progress or the result of the oldest step in flight. May raise BadLogits."""
        if isinstance(event, LayersDone):
            return self.role.computed(self.in_flight[0], event.layers, now)
        batch = self.in_flight.popleft()
        try:
            if BAD_TOKEN in event.tokens:
                if self._prefetcher:
                    self._prefetcher.withdraw(batch, event.tokens)
                if not (blamed := blame_adapters(batch.step, event)):
                    raise BadLogits("the model's logits are not numbers")
                event = blamed
            self._take_result(batch, event, now)
        finally:
            release_all(batch.block_tables)

    def tick(self, now: float) -> None:
        """End the sequences that their routers have stopped listing, and check timeouts."""
        cutoff = now - SILENCE_SECONDS
        for sequence in [s for s in self.requests.sequences.values() if s.listed_at < cutoff]:
            if not sequence.ended:  # A fork ends with the sequence that it waits for.
                self.role.remove(sequence)
        self.requests.tick(now)
        self.role.tick(now)
        if self._prefetcher:
            self._prefetcher.tick(now)

    def hand_back(self, sequences: list[Sequence], cause: Cause, detail: str) -> None:
        """End these sequences and their forks, so that their routers continue them elsewhere."""
        for sequence in sequences:
            for choice in reversed(sequence.with_forks):
                self.requests.report(choice, cause, detail)
                self.role.remove(choice)

    def switch_role(self, role: Role) -> None:
        """Only while idle. Weights and caches stay."""
        self._former_counters = self.role.counters()
        self.role = self.roles[role]

    def stats(self) -> dict[str, float]:
        """May be called from any thread."""
        computing = sum(batch.prompt_tokens for batch in list(self.in_flight))
        by_role = [role.counters() for role in self.roles.values()]
        return {
            "kv_tokens_total": self.pool.tokens_total,
            "kv_tokens_used": self.pool.tokens_used,
            "requests_active": len(self.requests.sequences),
            "queued_prompt_tokens": self.role.unscheduled_tokens() + computing,
            "prefill_tokens": self.totals.prefill_tokens,
            "generated_tokens": self.totals.generated_tokens,
            "kv_bytes_received": 0,
            "steps": self.totals.steps,
            "step_seconds": self.totals.seconds,
            **self.pool.cache_stats(),
            **self.adapters.stats(),
            **(self.requests.encoder.counters() if self.requests.encoder else {}),
            **self._former_counters,
            **self.role.counters(),
            **{name: sum(each[name] for each in by_role) for name in _OF_BOTH_ROLES},
        }

    def _why_impossible(self, sequence: Sequence) -> str | None:
        if sequence.sampling.processes_logits and not self._make_logits_states:
            return "this engine applies no penalties, biases or grammars"
        if sequence.media and not self.requests.encoder:
            return "this worker serves only text: it has --language-model-only, or no vision tower"
        return why_impossible(sequence, self.limits, self.pool.longest)

    def _most_in_flight(self) -> int:
        """A pipeline takes more steps, but only of prompts.

        A decode row can refer to a token of the step before, and of no earlier one.
        """
        if self.role.name == "decode" or self.limits.steps_in_flight == STEPS_IN_FLIGHT:
            return STEPS_IN_FLIGHT
        decodes = any(each.status in _DECODING for each in self.requests.sequences.values())
        return STEPS_IN_FLIGHT if decodes else self.limits.steps_in_flight

    def _queue(self, sequence: Sequence, order: Order, problem: str | None, now: float) -> None:
        """Before its role gets it, it may wait for the store and then for its adapter's slot."""
        if sequence.ended:  # It was cancelled while its grammar was being compiled.
            return
        if problem is not None:
            return self._refuse(sequence, Cause.REJECTED, problem)
        queue = partial(self._add_to_role, sequence, order)
        if sequence.adapter and isinstance(order, Generate):
            queue = partial(self.adapters.wait_for_slot, sequence, queue)
        if self._prefetcher and (isinstance(order, Prefill) or order.source is None):
            return self._prefetcher.add(sequence, queue, now)
        queue()

    def _add_to_role(self, sequence: Sequence, order: Order) -> None:
        try:
            self.role.add(sequence, order)
        except Rejected as rejection:
            self._refuse(sequence, Cause.REJECTED, str(rejection))

    def _refuse(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        """End a sequence that is in no queue yet, and its forks."""
        for choice in sequence.with_forks:
            self.requests.report(choice, cause, detail)
            self.requests.end(choice)

    def _add_extras(self, batch: Batch) -> None:
        """What only some requests have: an adapter, pictures, or activations to return."""
        step, sequences = batch.step, batch.sequences
        if self.limits.max_adapters:
            step.adapters = [sequence.adapter for sequence in sequences]
            self.adapters.note_step(step.adapters)
        if self._has_had_media:
            add_media(batch)
        if self._has_had_records:
            step.recorded = {row: s.record for row, s in enumerate(sequences) if s.record}

    def _take_result(self, batch: Batch, result: StepResult, now: float) -> None:
        step = batch.step
        batch.seconds, self.step_began = now - self.step_began, now
        self.totals.add(batch)
        if self._prefetcher:
            self._prefetcher.stepped(batch)
        for sample, failure in result.failures.items():
            if batch.is_current(row := step.samples[sample]):
                self.requests.report(batch.sequences[row], Cause.REJECTED, failure)
                self.role.remove(batch.sequences[row])
        for row in filter(batch.is_current, range(step.decodes, len(step.starts))):
            publish(self.pool, batch.sequences[row], step.starts[row] + step.counts[row])
        batch.keep_prompt_scores(result)
        samples = batch.current_samples(result)
        if result.activations:
            send_activations(batch, result, self.requests.send)
        if batch.hybrid:
            batch.hybrid.settle(batch.sequences, batch.is_current, batch.accepted)
        self.totals.generated_tokens += 0 if self.limits.pooling else len(samples.tokens)
        self.requests.observer.stepped(len(samples.tokens) if step.drafts else step.decodes)
        self.role.sampled(samples)
        self.role.computed(batch, None, now)
