"""A prefill worker's scheduler: chunked prefill, and offering each prompt's pages to decode.

A prompt gets all the pages it needs before its first chunk. One that is not claimed yet may
start, within a budget, but claimed prompts go first and evict it. Without these two rules, a
prefill and a decode worker with tight pools could wait for each other for ever.

Among the claimed prompts, classes of requests take turns from step to step.
"""

from collections.abc import Iterable
from functools import partial

from common.kvcache.pages import BlockTable, PagePool
from common.scheduler.batch import Batch, Samples
from common.scheduler.encoding import after_encoding
from common.scheduler.prompt_order import PromptOrder
from common.scheduler.requests import RequestTable
from common.scheduler.reuse import Reuse, look_up, place
from common.scheduler.role import Order, Queue
from common.scheduler.sequence import Sequence, Status
from common.wire.info import Role
from common.wire.messages import Cause, Claim, Message, Offer, Prefill, Release
from common.wire.request_class import RequestClass
from kvtransfer.handoff import Transfer
from kvtransfer.sender import FirstToken, KVSender, Outgoing

UNCLAIMED_SHARE = 0.5
"""The most of the pool that unclaimed prompts may take."""


class PrefillScheduler:
    name: Role = "prefill"

    def __init__(self, pool: PagePool, requests: RequestTable, transfer: Transfer) -> None:
        self._pool, self._requests, self._layer_groups = pool, requests, transfer.layer_groups
        self.sender = KVSender(transfer, requests.send, self)
        self.resume_at: float | None = None
        self._claimed: dict[RequestClass, Queue] = {}
        """Waiting for pages, and claimed or in no need of a hand-off. No queue here is empty."""
        self._unclaimed: Queue = {}
        """Waiting for pages. An evicted prompt or a suspect is in no queue until it is claimed."""
        self._computing: Queue = {}
        """With pages, and with chunks still to launch."""
        self._evictable: Queue = {}
        """With pages, and unclaimed."""
        self._evictions = 0
        self._prompt_order = PromptOrder()

    def add(self, sequence: Sequence, order: Order) -> None:
        assert isinstance(order, Prefill)
        self._requests.move(sequence, Status.PREFILL_QUEUE)
        if not order.handoff:
            return self._add_claimed(sequence)
        # A suspect waits for its claim. If the decode worker refuses it, the router moves on, and
        # could not blame it for bringing this worker down.
        if not sequence.suspect:
            self._unclaimed[sequence.attempt] = sequence
        self.sender.open(sequence.attempt)

    def remove(self, sequence: Sequence) -> None:
        self._remove_claimed(sequence)
        for queue in self._unclaimed, self._computing, self._evictable:
            queue.pop(sequence.attempt, None)
        self.sender.cancel(sequence.attempt)
        self._requests.end(sequence)

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        if not isinstance(message, Claim | Release):
            return
        self.sender.receive(peer, message, now)
        sequence = self._requests.sequences.get(message.attempt)
        if isinstance(message, Claim) and sequence and sequence.status is Status.NEW:
            # Its grammar is compiling. Without an answer, the decode worker would give up.
            self._requests.send(peer, Offer(message.attempt, None))

    def schedule(self, batch: Batch, device_idle: bool, now: float) -> None:
        if self._schedule_claimed(batch, now):
            self._add_chunks(batch, [s for s in self._computing.values() if self._is_evictable(s)])
            if self._unclaimed and not batch.full:
                self._start_unclaimed(batch)
        self._prompt_order.note(batch)

    def sampled(self, samples: Samples) -> None:
        """Send each prompt's first token to its router, and keep it for the confirmation."""
        new, handoffs = Samples([], [], {}), self.sender.handoffs
        for row, sequence in enumerate(samples.sequences):
            assert sequence.block_table
            sequence.block_table.sound = True
            first = FirstToken(samples.tokens[row], samples.logprobs.get(row))
            if handoff := handoffs.get(sequence.attempt):
                if handoff.first:  # After an eviction, the token that was already sent stands.
                    continue
                handoff.first, handoff.cached = first, sequence.cached
            if first.logprobs:
                new.logprobs[len(new.tokens)] = first.logprobs
            new.sequences.append(sequence)
            new.tokens.append(first.token)
        self._requests.emit(new)
        for sequence in new.sequences:
            if sequence.attempt not in handoffs:
                self.remove(sequence)

    def computed(self, batch: Batch, layers: int | None, now: float) -> None:
        """Offer what has become final: whole pages, or some layers of a prompt's last chunk."""
        for row, sequence in enumerate(batch.sequences):
            handoff = self.sender.handoffs.get(sequence.attempt)
            if not handoff or not batch.is_current(row):
                continue
            end = batch.step.starts[row] + batch.step.counts[row]
            if end == len(sequence.tokens):
                self._list_side_groups(handoff, batch.block_tables[row], end)
            if end == len(sequence.tokens) and layers is None:
                handoff.ready_pages, handoff.computed_at = self._pool.pages_for(end), now
                self._requests.move(sequence, Status.WAIT_DECODE)
            elif end == len(sequence.tokens) and layers:
                handoff.ready_layers = layers
            elif layers is None:
                handoff.ready_pages = end // self._pool.page_size
            else:
                continue
            self.sender.offer(handoff)

    def tick(self, now: float) -> None:
        self.sender.tick(now)

    def set_compatibility(self, digest: str) -> None:
        self.sender.set_compatibility(digest)

    def unstarted(self) -> list[Sequence]:
        held = self._requests.sequences.values()
        return [s for s in held if not s.block_table or self._is_evictable(s)]

    def fault(self, now: float) -> str | None:
        return None

    def load(self, computing: bool) -> float:
        """One prompt fills the device, so the mean of this is the share of time that it is busy."""
        return float(computing)

    def counters(self) -> dict[str, float]:
        held = list(self._requests.sequences.values())  # The HTTP thread asks, so take a copy.
        waiting = sum(not sequence.block_table for sequence in held)
        return {"requests_waiting": waiting, "evictions": self._evictions}

    def unscheduled_tokens(self) -> int:
        held = list(self._requests.sequences.values())
        return sum(
            len(s.tokens) - s.num_computed_tokens for s in held if s.status is not Status.DECODE
        )

    def handoff_pages(self) -> dict[str, int]:
        return {"leased": self.sender.pages_leased()}

    # What the sender reports

    def claimed(self, attempt: int) -> None:
        if not self._evictable.pop(attempt, None):
            self._unclaimed.pop(attempt, None)
            self._add_claimed(self._requests.sequences[attempt])

    def delivered(self, attempt: int) -> None:
        self.remove(self._requests.sequences[attempt])

    def abandoned(self, attempt: int) -> None:
        detail = "the decode worker stopped claiming the request"
        self._give_up(self._requests.sequences[attempt], Cause.LOST, detail)

    # Filling a step

    def _schedule_claimed(self, batch: Batch, now: float) -> bool:
        """Returns False if a claimed prompt lacks pages. Unclaimed ones must then take none."""
        if not self._claimed and not self._computing:
            return True
        begun = [s for s in self._computing.values() if not self._is_evictable(s)]
        blocked = False
        oldest = [next(iter(queue.values())) for queue in self._claimed.values()]
        for each in self._prompt_order.classes(begun + oldest, now):
            self._add_chunks(batch, [s for s in begun if s.request_class == each])
            while (queue := self._claimed.get(each)) and not batch.full:
                sequence = next(iter(queue.values()))
                if blocked and not self._may_overtake(sequence, batch):
                    break
                if (reuse := self._make_room(sequence)) is None:
                    blocked = True
                    break
                self._remove_claimed(sequence)
                self._start(batch, sequence, reuse)
        return not blocked

    def _may_overtake(self, sequence: Sequence, batch: Batch) -> bool:
        """A prompt of one chunk may pass one that waits for a long prompt to free its pages."""
        claimed = (s for s in self._computing.values() if not self._is_evictable(s))
        chunk = batch.limits.chunk_tokens
        return len(sequence.tokens) <= chunk and any(len(s.tokens) > chunk for s in claimed)

    def _start_unclaimed(self, batch: Batch) -> None:
        held = _pages_of(self._evictable.values())
        while self._unclaimed and not batch.full:
            sequence = next(iter(self._unclaimed.values()))
            reuse = look_up(self._pool, sequence, leased=True)
            held += reuse.pages
            if reuse.needed > self._free or held > self._pool.total * UNCLAIMED_SHARE:
                return
            self._evictable[sequence.attempt] = self._unclaimed.pop(sequence.attempt)
            self._start(batch, sequence, reuse)

    def _start(self, batch: Batch, sequence: Sequence, reuse: Reuse) -> None:
        self._requests.move(sequence, Status.PREFILL)
        transferred = sequence.attempt in self.sender.handoffs
        ready = partial(self._placed, sequence)
        encoded = after_encoding(self._requests.encoder, sequence, ready, self._give_up)
        place(self._pool, sequence, reuse, encoded, transferred)
        if sequence.attempt in self._computing:  # Not so while it waits for pages or features.
            self._add_chunks(batch, [sequence])

    def _give_up(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        self._requests.report(sequence, cause, detail)
        self.remove(sequence)

    def _placed(self, sequence: Sequence) -> None:
        """Its cached pages are in the pool, and can be read while the others are computed."""
        self._computing[sequence.attempt] = sequence
        if handoff := self.sender.handoffs.get(sequence.attempt):
            handoff.block_table = sequence.block_table
            handoff.ready_pages = sequence.num_computed_tokens // self._pool.page_size
            if handoff.ready_pages:
                self.sender.offer(handoff)

    def _add_chunks(self, batch: Batch, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not batch.full and batch.add_chunk(sequence):
                del self._computing[sequence.attempt]
                if sequence.attempt in self.sender.handoffs:
                    batch.step.layer_groups = self._layer_groups

    def _add_claimed(self, sequence: Sequence) -> None:
        self._claimed.setdefault(sequence.request_class, {})[sequence.attempt] = sequence

    def _remove_claimed(self, sequence: Sequence) -> None:
        queue = self._claimed.get(sequence.request_class)
        if queue and queue.pop(sequence.attempt, None) and not queue:
            del self._claimed[sequence.request_class]

    # Pages

    @property
    def _free(self) -> int:
        """The pages that prompts may take."""
        return self._pool.free

    def _is_evictable(self, sequence: Sequence) -> bool:
        return sequence.attempt in self._evictable

    def _idle_unclaimed(self) -> list[Sequence]:
        """The unclaimed prompts that are in no step, so that evicting one frees its pages."""
        return [s for s in self._evictable.values() if s.block_table and s.block_table.users == 1]

    def _list_side_groups(self, handoff: Outgoing, table: BlockTable, length: int) -> None:
        """Which pages have the prompt's last window and its state is known from its last chunk."""
        footprint = self._pool.footprint
        passed = (footprint.first_kept(length) - table.window_from) * footprint.window_width
        handoff.window_pages, handoff.state_pages = table.window[passed:], table.state

    def _make_room(self, sequence: Sequence) -> Reuse | None:
        """Evict unclaimed prompts, newest first, until it fits. Returns None if it does not."""
        reuse = look_up(self._pool, sequence, leased=True)
        if (shortage := reuse.needed - self._free) <= 0:
            return reuse
        idle = self._idle_unclaimed()
        if _pages_of(idle) < shortage:
            return None
        while idle and not self._pool.saving:
            self._evict(idle.pop())
            reuse = look_up(self._pool, sequence, leased=True)
            if reuse.needed <= self._free:
                return reuse
        return None

    def _evict(self, sequence: Sequence) -> None:
        del self._evictable[sequence.attempt]
        self._computing.pop(sequence.attempt, None)
        handoff = self.sender.handoffs[sequence.attempt]
        handoff.block_table, handoff.ready_pages, handoff.ready_layers = None, 0, 0
        handoff.window_pages, handoff.state_pages = [], []
        sequence.drop_pages()
        self._evictions += 1
        self._requests.move(sequence, Status.PREFILL_QUEUE)


def _pages_of(sequences: Iterable[Sequence]) -> int:
    """With the snapshot that a prompt keeps until its first step, which an eviction frees too."""
    tables = filter(None, (sequence.block_table for sequence in sequences))
    return sum(len(table.pages) + len(table.side_pages) for table in tables)
