"""A decode worker's scheduler: admission, pulling prompts, and continuous batching.

A request waits until `admission.py` finds room for it, and then gets pages for its prompt. It
pulls that prompt's KV cache from a prefill worker, or computes it here in chunks if its order
names none. Either way it skips the pages that are cached. From then on it has a row in every step.

If the pool runs out, or a much shorter request needs the room, a running sequence is retracted: it
gives up its pages and queues again. A request's forks are admitted with it, and run when it does.
"""

from functools import partial
from itertools import islice

from common.kvcache.pages import PagePool
from common.scheduler.batch import Batch, Samples
from common.scheduler.encoding import after_encoding
from common.scheduler.prompt_order import PromptOrder
from common.scheduler.requests import RequestTable
from common.scheduler.reuse import Reuse, look_up, place, publish_all, publish_output
from common.scheduler.role import Order, Queue, Rejected
from common.scheduler.sequence import Sequence, Status
from common.step import BatchLimits
from common.wire.address import Address
from common.wire.info import Role
from common.wire.messages import Cause, Confirm, Generate, Message, Pace, ToDecode
from decode_node.admission import Estimates, shared_pages
from decode_node.chunking import ChunkSizer
from decode_node.load import Slowdown
from decode_node.pace import pace_of
from decode_node.preemption import Preemption, Preemptor, pages_needed
from decode_node.speculation import Speculator
from decode_node.waiting import WaitingQueue
from decode_node.yielding import Yielding
from kvtransfer.handoff import Transfer
from kvtransfer.receiver import KVReceiver

OVERTAKERS = 32
"""How many requests are tried in one round of admission behind one that does not fit."""
TAIL_STEP_TOKENS = 256
"""The most tokens of local tails in a step that also decodes. Up to about this size a GPU's step
is bound by reading the weights, so the tails add little to the ITL."""


class DecodeScheduler:
    name: Role = "decode"

    def __init__(
        self,
        pool: PagePool,
        requests: RequestTable,
        limits: BatchLimits,
        transfer: Transfer | None,
        estimates: Estimates,
        yielding: Yielding,
        speculator: Speculator | None,
    ) -> None:
        self._pool, self._requests, self._limits = pool, requests, limits
        self._estimates, self._yielding, self._speculator = estimates, yielding, speculator
        self.receiver, self._can_pull = KVReceiver(transfer, self), transfer is not None
        self.resume_at: float | None = None
        self._waiting = WaitingQueue()
        self._admitted: Queue = {}
        """All that have pages. Each also has a row, so there are at most `max_rows`."""
        self._placed: Queue = {}
        """Just admitted, with their cached pages in the pool. The rest is yet to be begun."""
        self._prefilling: Queue = {}
        """With chunks of their prompts still to launch here."""
        self._running: Queue = {}
        """The decode batch. A prompt joins it as soon as its last chunk is launched."""
        self._forked: list[Sequence] = []
        """Running forks that have yet to copy their prompt's last block and state."""
        self._tail_launched = False
        """Whether the last step had the last chunk of a local tail."""
        self._starved = False
        """Whether running sequences wait for pages, which admission must then leave to them."""
        self._refused_at: int | None = None
        """The pool's `returns` when admission last took nobody. None if it is worth a new try."""
        self._retractions = 0
        self._prompt_order, self._slowdown = PromptOrder(), Slowdown()
        self._chunk_sizer = ChunkSizer(limits.itl_target) if limits.itl_target else None
        self._preemptor = Preemptor(
            pool, limits.max_rows, self._waiting, self._admitted, self._running
        )

    def add(self, sequence: Sequence, order: Order) -> None:
        assert isinstance(order, Generate)
        for choice in sequence.with_forks:
            choice.max_length = min(choice.max_length, self._pool.longest)
        if sequence.generated >= sequence.limit:
            raise Rejected(f"the prompt fills the KV pool of {self._pool.longest} tokens")
        if order.source is None:
            sequence.tail, sequence.in_slack = order.tail, order.in_slack
        elif not self._can_pull:
            raise Rejected("this engine has no transfer, so it cannot pull a prompt")
        else:
            try:
                sequence.source = str(Address.parse(order.source))
            except ValueError as error:
                raise Rejected(str(error)) from None
        self._queue(sequence, Status.DECODE_QUEUE)
        self._refused_at = None

    def remove(self, sequence: Sequence) -> None:
        attempt = sequence.attempt
        if attempt in self._running:
            self._estimates.ended(sequence)
            self._preemptor.ended(sequence)
        self._waiting.discard(sequence)
        self._vacate(sequence)
        self._refused_at = None
        self.receiver.cancel(attempt)
        if self._speculator:
            self._speculator.forget(sequence)
        publish_output(self._pool, sequence)
        self._requests.end(sequence)
        for fork in sequence.with_forks:
            self._give_up(fork, Cause.LOST, "the choice whose prompt it shares has gone")

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        if isinstance(message, ToDecode):
            self.receiver.receive(message, now)

    def schedule(self, batch: Batch, device_idle: bool, now: float) -> None:
        may_step = self._admit(device_idle, now)
        self._begin_placed(now)
        speculator = self._speculator
        verifying = speculator and speculator.verifying and not device_idle
        if not may_step or self._yields_to_prefill(now) or verifying:
            return
        rows = [
            s
            for s in self._running.values()
            if s.num_computed_tokens + 1 < s.max_length
            and (not s.logits_state or s.logits_state.may_join(s.tokens, s.is_sampling))
        ]
        plan = speculator.plan(rows, device_idle) if speculator and not self._prefilling else {}
        if (plan and not device_idle) or not self._grow(rows, device_idle, now):
            return
        while self._forked and rows:
            if table := self._forked.pop().block_table:
                batch.step.copies += self._pool.branch_copies(table)
        if rows:
            batch.set_decodes(rows)
        self._add_chunks(batch, now)
        if batch.step.decodes and self._chunk_sizer:  # For the prompts that a prefill worker adds.
            batch.time_for = partial(self._chunk_sizer.room, in_slack=True)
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
        """A decode worker's steps have no layer groups, so the step has ended."""
        self._slowdown.stepped(batch)
        if self._chunk_sizer:
            self._chunk_sizer.measured(batch.step, batch.seconds)
        if self._speculator and batch.step.drafts:
            self._speculator.settled(batch)
        for row in filter(batch.is_current, batch.step.samples[batch.step.decodes :]):
            if batch.sequences[row].status is Status.LOCAL_PREFILL:
                self._requests.move(batch.sequences[row], Status.DECODE)

    def tick(self, now: float) -> None:
        self.receiver.tick(now)

    def set_compatibility(self, digest: str) -> None:
        self.receiver.compatibility = digest

    def unstarted(self) -> list[Sequence]:
        return [s for s in self._waiting.sequences.values() if s.status is Status.DECODE_QUEUE]

    def fault(self, now: float) -> str | None:
        return self.receiver.fault(now)

    def load(self, computing: bool) -> float:
        """The share in use of rows, pages or the device's time, whichever is scarcest.

        Requests that only wait for a slow prefill worker take rows and pages, but do not count.
        """
        pool, admitted = self._pool, len(self._admitted)
        full = max(admitted / self._limits.max_rows, pool.tokens_used / pool.tokens_total)
        if self._waiting:
            full = 1.0
        full *= (admitted - len(self.receiver.pulls)) / max(1, admitted)
        return max(full, self._slowdown.load if computing else 0.0)

    def pace(self, router: bytes) -> Pace | None:
        sizer, sequences = self._chunk_sizer, self._requests.sequences.values()
        return pace_of(sizer, self._limits, sequences, router) if sizer else None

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
            min(len(s.tokens) - s.num_computed_tokens, len(s.tokens) if s.tail is None else s.tail)
            for s in queued.values()
            if not s.source
        )

    def handoff_pages(self) -> dict[str, int]:
        return self.receiver.pages_by_state()

    # What the receiver reports

    def prefilled(self, attempt: int) -> None:
        self._requests.move(self._admitted[attempt], Status.TRANSFER)

    def pulled(self, confirm: Confirm) -> None:
        sequence = self._admitted[confirm.attempt]
        if confirm.token >= self._limits.vocab_size:
            return self._give_up(sequence, Cause.TRANSFER, "the first token is invalid")
        sequence.num_computed_tokens, sequence.cached = len(sequence.tokens), confirm.cached
        publish_all(self._pool, sequence, len(sequence.tokens))
        self._run(sequence)
        self._requests.move(sequence, Status.DECODE)
        self._refused_at = None
        logprobs = {0: confirm.logprobs} if confirm.logprobs else {}
        self.sampled(Samples([sequence], [confirm.token], logprobs))

    def pull_failed(self, attempt: int, cause: Cause, detail: str) -> None:
        self._give_up(self._admitted[attempt], cause, detail)

    # Admission

    def _queue(self, sequence: Sequence, status: Status) -> None:
        self._requests.move(sequence, status)
        self._waiting.add(sequence)

    def _give_up(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        self._requests.report(sequence, cause, detail)
        self.remove(sequence)

    def _give_up_all(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        for choice in reversed(sequence.with_forks):
            self._give_up(choice, cause, detail)

    def _admit(self, device_idle: bool, now: float) -> bool:
        """Returns False if a preemption must wait for the steps in flight, which hold pages."""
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
                self._preempt(victim, now)
            self._admit_preempting(preemption, now)
        return True

    def _admit_in_turn(self, now: float) -> None:
        rows = self._limits.max_rows
        room = rows - len(self._admitted)
        # Generating never makes room, so a full pool is not counted again in every step.
        if not room or self._starved or self._refused_at == self._pool.returns:
            return
        self._refused_at = self._pool.returns
        in_transfer = sum(self.handoff_pages().values())  # No retraction can free these.
        budget = self._estimates.budget(self._pool, self._admitted.values(), in_transfer)
        at_head = True
        for sequence in islice(self._waiting.in_turn(now), room + OVERTAKERS):
            reuse = look_up(self._pool, sequence)
            if self._refuse_if_uncached(sequence, reuse):
                continue
            if count := budget.choices_to_admit(sequence, reuse, rows - len(self._admitted), rows):
                self._split(sequence, count)
                budget.admit(sequence, reuse)
                self._allocate(sequence, reuse, now)
                if len(self._admitted) == rows:
                    return
            elif at_head and not self._waiting.may_be_overtaken(sequence, now):
                return
            else:
                at_head = False

    def _admit_preempting(self, preemption: Preemption, now: float) -> None:
        """It takes its victims' place, and so need not leave the others their headroom."""
        sequence, pool = preemption.sequence, self._pool
        reuse, count = look_up(pool, sequence), min(preemption.choices, len(sequence.with_forks))
        if not sequence.ended and not self._refuse_if_uncached(sequence, reuse):
            if pages_needed(pool, reuse, count) <= pool.free:
                self._split(sequence, count)
                self._allocate(sequence, reuse, now)
            elif pool.saving:  # The victims' pages come free once they are in host memory.
                return
        self._preemptor.finish(now)

    def _preempt(self, victim: Sequence, now: float) -> None:
        """One that is not running yet goes back to its router, which also cancels its prefill."""
        if victim.attempt in self._running:
            return self._retract(victim, now)
        self._give_up_all(victim, Cause.PREEMPTED, "a shorter request needed its place")

    def _refuse_if_uncached(self, sequence: Sequence, reuse: Reuse) -> bool:
        """Hand it back if it came for a cached prefix that has been evicted since."""
        lacking = len(sequence.tokens) - len(reuse.found) * self._pool.page_size
        if refused := sequence.tail is not None and lacking > sequence.tail:
            self._give_up(sequence, Cause.UNCACHED, f"{lacking} tokens are not cached")
        return refused

    def _split(self, sequence: Sequence, count: int) -> None:
        """Keep `count` choices. The others queue again together, and compute their prompt here."""
        choices = sequence.with_forks
        sequence.forks = choices[1:count]
        if rest := choices[count:]:
            rest[0].forks = rest[1:]
            self._queue(rest[0], Status.DECODE_QUEUE)

    def _allocate(self, sequence: Sequence, reuse: Reuse, now: float) -> None:
        pool, pulled, self._refused_at = self._pool, sequence.source is not None, None
        self._waiting.admit(sequence, now)
        self._admitted[sequence.attempt] = sequence
        self._requests.move(sequence, Status.WAIT_PREFILL if pulled else Status.LOCAL_PREFILL)
        ready = partial(self._placed.update, {sequence.attempt: sequence})
        encoded = after_encoding(self._requests.encoder, sequence, ready, self._give_up_all)
        place(pool, sequence, reuse, encoded, transferred=pulled)
        assert sequence.block_table
        for fork in sequence.with_forks[1:]:
            fork.block_table = pool.branch(sequence.block_table, shared_pages(pool, sequence))
            self._admitted[fork.attempt] = fork

    def _vacate(self, sequence: Sequence) -> None:
        """Give up its row, if it has one."""
        if self._admitted.pop(sequence.attempt, None):
            self._waiting.rows[sequence.request_class] -= 1
        for queue in self._placed, self._prefilling, self._running:
            queue.pop(sequence.attempt, None)

    def _begin_placed(self, now: float) -> None:
        while self._placed:
            sequence = self._placed.pop(attempt := next(iter(self._placed)))
            assert sequence.block_table
            if source := sequence.source:
                sequence.source = None  # If it is retracted later, it is computed again here.
                cached = sequence.num_computed_tokens // self._pool.page_size
                self.receiver.begin(attempt, source, sequence.block_table, cached, now)
            else:
                self._prefilling[attempt] = sequence

    # Filling a step

    def _yields_to_prefill(self, now: float) -> bool:
        """Whether to delay the next step, and leave a shared GPU to a prefill worker."""
        pulls = len(self.receiver.pulls)
        self._yielding.observe(len(self._admitted), pulls, now)
        due = self._yielding.until(now) if pulls and not self._tail_launched else None
        if due and any(s.tail is not None for s in self._prefilling.values()):
            due = None  # A local tail is a prompt too, so nothing delays its first two tokens.
        self.resume_at = due if self._running else None
        return due is not None

    def _add_chunks(self, batch: Batch, now: float) -> None:
        self._tail_launched = False
        if not self._prefilling:
            return
        for sequence in self._prompt_order.sort([*self._prefilling.values()], now):
            if batch.full:
                break
            if (room := self._room_for(sequence, batch)) > 0 and batch.add_chunk(sequence, room):
                self._tail_launched |= sequence.tail is not None
                sequence.tail = None  # If it is retracted later, it stays here whatever is cached.
                sequence.in_slack = False
                self._run(self._prefilling.pop(sequence.attempt))
            elif sequence.tail is None:
                break  # The step's time is used up.
        self._prompt_order.note(batch)

    def _room_for(self, sequence: Sequence, batch: Batch) -> int:
        """How much of its prompt fits the step. With no stream to delay, all of it may."""
        start = sequence.num_computed_tokens
        room = len(sequence.tokens) - start
        if batch.step.decodes and sequence.tail is not None:
            room = min(room, TAIL_STEP_TOKENS - batch.prompt_tokens)
        if batch.step.decodes and self._chunk_sizer:
            room = self._chunk_sizer.room(batch.step, start, room, sequence.in_slack)
        return room

    def _run(self, sequence: Sequence) -> None:
        """Its prompt's KV cache will be there for the next step, so it and its forks can decode."""
        self._running[sequence.attempt] = sequence
        for fork in sequence.with_forks[1:]:
            fork.num_computed_tokens, fork.cached = len(fork.tokens) - 1, sequence.cached
            fork.keys = sequence.keys.copy()
            assert fork.block_table and sequence.block_table
            self._pool.complete_branch(fork.block_table, sequence.block_table)
            self._running[fork.attempt] = fork
            self._forked.append(fork)
            self._requests.move(fork, Status.DECODE)
        sequence.forks = []

    def _grow(self, rows: list[Sequence], device_idle: bool, now: float) -> bool:
        """Give each row a block for its next token, retracting some if the pool has run out.

        Returns False to wait for the step in flight, which may free pages. If pages will come free
        once they are copied to host memory, the rows that lack one skip this step instead.
        """
        size = self._pool.page_size
        full = [
            s
            for s in rows
            if not s.num_computed_tokens % size
            and s.block_table
            and s.num_computed_tokens == len(s.block_table.pages) * size
        ]
        if len(full) > self._pool.free_blocks and not self._pool.saving:
            if not device_idle:
                return False
            rows.sort(key=lambda s: (len(s.tokens) >= s.spared_below, -s.generated))
            while len(full) > self._pool.free_blocks and not self._pool.saving:
                self._retract(rows.pop(), now)
                self._retractions += 1
                full = [s for s in full if s.block_table]
        self._starved = len(full) > self._pool.free_blocks
        for sequence in full:
            assert sequence.block_table
            if self._pool.free_blocks:
                self._pool.grow(sequence.block_table)
            else:
                rows.remove(sequence)
        return True

    def _retract(self, sequence: Sequence, now: float) -> None:
        self._vacate(sequence)
        sequence.queued_at = now
        self._queue(sequence, Status.RETRACTED)
        publish_output(self._pool, sequence)
        sequence.drop_pages()
