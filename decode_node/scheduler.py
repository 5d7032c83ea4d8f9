"""A request's way through a decode worker.

waiting -> pulling (or prefilling, when no prefill worker is named) -> running
running -> retracted (for want of pages, or for a shorter request) -> prefilling -> running

Either way it starts after the pages that are cached, once those are back from host memory.
The forks of a request are admitted with it, and start running when it does.
"""

from functools import partial
from itertools import islice

from common.kvcache.pages import PagePool
from common.scheduler.batch import Batch, Samples
from common.scheduler.policy import Rejected
from common.scheduler.requests import RequestTable
from common.scheduler.reuse import Reuse, look_up, place, publish, publish_output
from common.scheduler.round_robin import RoundRobin
from common.scheduler.sequence import Sequence
from common.step import BatchLimits
from common.wire.address import Address
from common.wire.info import Role
from common.wire.messages import Cause, Confirm, Generate, Message, Prefill, ToDecode
from decode_node.admission import Estimates, shared_pages
from decode_node.load import Slowdown
from decode_node.preemption import Preemption, Preemptor, pages_needed
from decode_node.speculation import Speculator
from decode_node.waiting import WaitingQueue
from decode_node.yielding import Yielding
from kvtransfer.receiver import KVReceiver, ReceiverSetup

OVERTAKERS = 32
"""How many requests are tried in one round behind one that does not fit."""
TAIL_STEP_TOKENS = 256
"""The most tokens of tails in a step that others stream from. A GPU's step is still bound by
reading the weights at about this size."""

Queue = dict[int, Sequence]
"""By attempt, oldest first."""


class DecodeScheduler:
    role: Role = "decode"

    def __init__(
        self,
        pool: PagePool,
        requests: RequestTable,
        limits: BatchLimits,
        estimates: Estimates,
        pulls: ReceiverSetup,
        yield_seconds: float = 0.0,
        speculator: Speculator | None = None,
        yield_always: bool = False,
    ) -> None:
        self._pool, self._requests, self._limits, self._estimates = (
            pool,
            requests,
            limits,
            estimates,
        )
        self._yielding, self._speculator = Yielding(yield_seconds, yield_always), speculator
        self._enter = requests.observer.enter
        self.receiver = KVReceiver(pulls, self)
        self._waiting = WaitingQueue()
        self._admitted: Queue = {}
        """With pages: pulling, prefilling or running."""
        self._prefilling: Queue = {}
        self._running: Queue = {}
        self._forked: list[Sequence] = []
        """Running, and yet to copy the last page of their prompt."""
        self._sources: dict[int, str] = {}
        self._tails: dict[int, int] = {}
        """By attempt that was sent here for its cached prefix, the most that may be computed."""
        self._tail_launched = False
        """Whether the last step ended a tail."""
        self._starved = False
        """Whether running requests wait for pages, which admission must then leave to them."""
        self._placed: Queue = {}
        """With their cached pages in the pool, and yet to be pulled or computed."""
        self._refused_at: int | None = None
        """The pool's `returns` when admission last took nobody, until anything else changes."""
        self.resume_at: float | None = None
        self._retractions = 0
        self._round_robin, self._slowdown = RoundRobin(), Slowdown()
        self._preemptor = Preemptor(
            pool, limits.max_rows, self._waiting, self._admitted, self._running
        )

    def add(self, sequence: Sequence, order: Prefill | Generate, now: float) -> None:
        assert isinstance(order, Generate)
        for member in sequence.with_forks:
            member.max_length = min(member.max_length, self._pool.tokens_total)
        if sequence.generated >= sequence.limit:
            raise Rejected(f"the prompt fills the KV pool of {self._pool.tokens_total} tokens")
        if order.source is not None:
            try:
                self._sources[sequence.attempt] = str(Address.parse(order.source))
            except ValueError as error:
                raise Rejected(str(error)) from None
        elif order.tail is not None:
            self._tails[sequence.attempt] = order.tail
        self._waiting.add(sequence)
        self._enter(sequence, "decode_queue")
        self._refused_at = None

    def remove(self, sequence: Sequence) -> None:
        attempt = sequence.attempt
        if attempt in self._running:
            self._estimates.ended(sequence)
            self._preemptor.ended(sequence)
        self._waiting.discard(sequence)
        if self._admitted.pop(attempt, None):
            self._waiting.rows[sequence.request_class] -= 1
        for queue in self._placed, self._prefilling, self._running:
            queue.pop(attempt, None)
        self._sources.pop(attempt, None)
        self._tails.pop(attempt, None)
        self._refused_at = None
        self.receiver.cancel(attempt)
        if self._speculator:
            self._speculator.forget(sequence)
        publish_output(self._pool, sequence)
        self._requests.end(sequence)
        for fork in sequence.with_forks:
            self._requests.report(fork, Cause.LOST, "the choice whose prompt it shares has gone")
            self.remove(fork)

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        if isinstance(message, ToDecode):
            self.receiver.receive(message, now)

    def schedule(self, batch: Batch, device_idle: bool, now: float) -> None:
        if device_idle:
            self._slowdown.device_idle(now)
        may_step = self._admit(device_idle, now)
        self._begin_placed(now)
        if not may_step:
            return
        self._yielding.observe(len(self._admitted), len(self.receiver), now)
        # A tail is a prompt too, and is hurried to its second token.
        hurried = self._tail_launched or not self._tails.keys().isdisjoint(self._prefilling)
        if self.receiver and not hurried and (due := self._yielding.until(now)):
            self.resume_at = due if self._running else None
            return
        self.resume_at, speculator = None, self._speculator
        if speculator and speculator.verifying:
            return
        rows = [s for s in self._running.values() if s.num_computed_tokens + 1 < s.max_length]
        rows = [
            s
            for s in rows
            if not s.logits_state or s.logits_state.may_join(s.tokens, s.is_sampling)
        ]
        plan = speculator.plan(rows, device_idle) if speculator and not self._prefilling else {}
        if (plan and not device_idle) or not self._grow(rows, device_idle, now):
            return
        batch.set_decodes(rows)
        while self._forked:
            if (block_table := self._forked.pop().block_table) and block_table.original is not None:
                batch.step.copies.append((block_table.original, block_table.pages[-1]))
        self._add_chunks(batch)
        if speculator and batch.sequences:
            speculator.add(batch, plan)
        if batch.sequences or not self._running:
            self._yielding.stepped(now)

    def sampled(self, samples: Samples) -> None:
        ended = self._requests.emit(samples)
        for sequence, token in zip(samples.sequences, samples.tokens, strict=True):
            sequence.tokens.append(token)
        for sequence in ended:
            self.remove(sequence)

    def computed(self, batch: Batch, layers: int | None, now: float) -> None:
        """Nobody waits for a decode worker's pages, so this only keeps accounts."""
        if layers is None:
            self._slowdown.stepped(batch, now)
        if self._speculator and batch.step.drafts:
            self._speculator.settled(batch)
        for row in filter(batch.is_current, batch.step.samples[batch.step.decodes :]):
            self._enter(batch.sequences[row], "decode")

    def tick(self, now: float) -> None:
        self.receiver.tick(now)

    def unstarted(self) -> list[Sequence]:
        return self._waiting.unstarted()

    def fault(self, now: float) -> str | None:
        return self.receiver.fault(now)

    def load(self, computing: bool) -> float:
        """Rows, pages or the device's time, whichever is scarcest.

        Requests that only wait for a slow prefill fill the first two, and do not count.
        """
        pool, admitted = self._pool, len(self._admitted)
        full = max(admitted / self._limits.max_rows, pool.tokens_used / pool.tokens_total)
        if self._waiting:
            full = 1.0
        full *= (admitted - len(self.receiver)) / max(1, admitted)
        return max(full, self._slowdown.load if computing else 0.0)

    def counters(self) -> dict[str, float]:
        return {
            "requests_waiting": len(self._waiting),
            "retractions": self._retractions,
            "preemptions": self._preemptor.victims,
            "kv_bytes_received": self.receiver.bytes_received,
            "transfer_seconds": self.receiver.read_seconds,
            "handoffs": self.receiver.handoffs,
            "handoff_tail_seconds": self.receiver.tail_seconds,
            "draft_tokens": self._speculator.drafted if self._speculator else 0,
            "accepted_draft_tokens": self._speculator.accepted if self._speculator else 0,
        }

    def unscheduled_tokens(self) -> int:
        queued = self._waiting.sequences | self._placed | self._prefilling
        return sum(
            min(len(s.tokens) - s.num_computed_tokens, self._tails.get(attempt, len(s.tokens)))
            for attempt, s in queued.items()
            if attempt not in self._sources
        )

    def handoff_pages(self) -> dict[str, int]:
        return self.receiver.pages_by_state()

    # What the puller reports

    def prefilled(self, attempt: int) -> None:
        self._enter(self._admitted[attempt], "transfer")

    def pulled(self, confirm: Confirm) -> None:
        sequence = self._admitted[confirm.attempt]
        if confirm.token >= self._limits.vocab_size:
            return self.pull_failed(confirm.attempt, Cause.TRANSFER, "the first token is invalid")
        sequence.num_computed_tokens, sequence.cached = len(sequence.tokens), confirm.cached
        publish(self._pool, sequence, len(sequence.tokens))
        self._run(sequence)
        self._enter(sequence, "decode")
        self._refused_at = None
        self.sampled(Samples.one(sequence, confirm.token, confirm.logprobs))

    def pull_failed(self, attempt: int, cause: Cause, detail: str) -> None:
        sequence = self._admitted[attempt]
        self._requests.report(sequence, cause, detail)
        self.remove(sequence)

    def _begin_placed(self, now: float) -> None:
        while self._placed:
            sequence = self._placed.pop(attempt := next(iter(self._placed)))
            assert sequence.block_table
            if source := self._sources.pop(attempt, None):
                cached = sequence.num_computed_tokens // self._pool.page_size
                self.receiver.begin(attempt, source, sequence.block_table, cached, now)
            else:
                self._prefilling[attempt] = sequence

    def _add_chunks(self, batch: Batch) -> None:
        self._tail_launched = False
        if not self._prefilling:
            return
        for sequence in self._round_robin.sort(self._prefilling.values()):
            most = self._limits.chunk_tokens
            if batch.step.decodes and sequence.attempt in self._tails:
                most = TAIL_STEP_TOKENS - batch.prompt_tokens
            if not batch.full and most > 0 and batch.add_chunk(sequence, most):
                self._tail_launched |= self._tails.pop(sequence.attempt, None) is not None
                self._run(self._prefilling.pop(sequence.attempt))
        self._round_robin.note(batch)

    def _run(self, sequence: Sequence) -> None:
        """Its prompt's KV cache is there for the next step, and so for its forks."""
        self._running[sequence.attempt] = sequence
        for fork in sequence.with_forks[1:]:
            fork.num_computed_tokens, fork.cached = len(fork.tokens) - 1, sequence.cached
            fork.keys = sequence.keys.copy()
            self._running[fork.attempt] = fork
            self._forked.append(fork)
            self._enter(fork, "decode")
        sequence.forks = []

    def _admit(self, device_idle: bool, now: float) -> bool:
        """Returns False to wait for the running steps, which hold the pages of who gives way."""
        if not self._waiting:
            return True
        preemptor = self._preemptor
        if preemptor.pending:
            self._admit_preempting(preemptor.pending, now)
        if not preemptor.pending:
            self._admit_in_turn(now)
        while preemption := preemptor.due(now):
            if not device_idle:
                return False
            preemptor.begin(preemption)
            for victim in preemption.victims:
                self._give_way(victim, now)
            self._admit_preempting(preemption, now)
        return True

    def _admit_in_turn(self, now: float) -> None:
        rows = self._limits.max_rows
        room = rows - len(self._admitted)
        # Generating never makes room, so a full pool is not counted again in every step.
        if not room or self._starved or self._refused_at == self._pool.returns:
            return
        self._refused_at = self._pool.returns
        in_transfer = self.receiver.pages_in_transfer()
        budget = self._estimates.budget(self._pool, self._admitted.values(), in_transfer)
        at_head = True
        for sequence in islice(self._waiting.in_turn(now), room + OVERTAKERS):
            reuse = look_up(self._pool, sequence)
            if self._refuse_if_uncached(sequence, reuse):
                continue
            if count := budget.choices_to_admit(sequence, reuse, rows - len(self._admitted), rows):
                self._split(sequence, count)
                budget.admit(sequence, reuse, by_transfer=sequence.attempt in self._sources)
                self._allocate(sequence, reuse, now)
                if len(self._admitted) == rows:
                    return
            elif at_head and not self._waiting.may_be_overtaken(sequence, now):
                return
            else:
                at_head = False

    def _admit_preempting(self, preemption: Preemption, now: float) -> None:
        """It takes the place of others, and so need not leave the rest their room to grow."""
        sequence, pool = preemption.sequence, self._pool
        reuse, count = look_up(pool, sequence), min(preemption.choices, len(sequence.with_forks))
        if not sequence.ended and not self._refuse_if_uncached(sequence, reuse):
            if pages_needed(pool, sequence, reuse, count) <= pool.free:
                self._split(sequence, count)
                self._allocate(sequence, reuse, now)
            elif pool.saving:  # The pages are on their way to host memory.
                return
        self._preemptor.finish(now)

    def _give_way(self, victim: Sequence, now: float) -> None:
        """A prompt goes back to its router, which also takes it from the prefill worker."""
        if victim.attempt in self._running:
            return self._retract(victim, now)
        for member in reversed(victim.with_forks):
            self._requests.report(member, Cause.PREEMPTED, "a shorter request needed its place")
            self.remove(member)

    def _refuse_if_uncached(self, sequence: Sequence, reuse: Reuse) -> bool:
        lacking = len(sequence.tokens) - len(reuse.found) * self._pool.page_size
        if refused := lacking > self._tails.get(sequence.attempt, lacking):
            self._requests.report(sequence, Cause.UNCACHED, f"{lacking} tokens are not cached")
            self.remove(sequence)
        return refused

    def _split(self, sequence: Sequence, count: int) -> None:
        """The choices beyond `count` queue again as a family, whose prompt is computed here."""
        family = sequence.with_forks
        sequence.forks = family[1:count]
        if rest := family[count:]:
            rest[0].forks = rest[1:]
            self._waiting.add(rest[0])
            self._enter(rest[0], "decode_queue")

    def _allocate(self, sequence: Sequence, reuse: Reuse, now: float) -> None:
        attempt, self._refused_at = sequence.attempt, None
        self._waiting.admit(sequence, now)
        self._admitted[attempt] = sequence
        pulled, ready = attempt in self._sources, partial(self._placed.update, {attempt: sequence})
        self._enter(sequence, "wait_prefill" if pulled else "local_prefill")
        place(self._pool, sequence, reuse, ready, transferred=pulled)
        assert sequence.block_table
        for fork in sequence.with_forks[1:]:
            fork.block_table = self._pool.branch(
                sequence.block_table, shared_pages(self._pool, sequence)
            )
            self._admitted[fork.attempt] = fork

    def _grow(self, rows: list[Sequence], device_idle: bool, now: float) -> bool:
        """Give each row a page for its token, retracting some if the pool has run out.

        Returns False to wait for the running step, which may free pages and holds its own. While
        pages are on their way to host memory, the rows that lack one sit the step out instead.
        """
        size = self._pool.page_size
        full = [
            s
            for s in rows
            if not s.num_computed_tokens % size
            and s.block_table
            and s.num_computed_tokens == len(s.block_table.pages) * size
        ]
        if len(full) > self._pool.free and not self._pool.saving:
            if not device_idle:
                return False
            rows.sort(key=lambda s: (len(s.tokens) >= s.spared_below, -s.generated))
            while len(full) > self._pool.free and not self._pool.saving:
                self._retract(rows.pop(), now)
                self._retractions += 1
                full = [s for s in full if s.block_table]
        self._starved = len(full) > self._pool.free
        for sequence in full:
            assert sequence.block_table
            if self._pool.free:
                self._pool.grow(sequence.block_table)
            else:
                rows.remove(sequence)
        return True

    def _retract(self, sequence: Sequence, now: float) -> None:
        del self._admitted[sequence.attempt], self._running[sequence.attempt]
        self._waiting.rows[sequence.request_class] -= 1
        sequence.queued_at = now
        self._waiting.add(sequence, retracted=True)
        publish_output(self._pool, sequence)
        sequence.drop_pages()
        self._enter(sequence, "retracted")
