"""Which prompts a prefill worker computes next, and what becomes of their pages.

A prompt's pages are reserved whole before its first chunk. A prompt that no decode worker has
claimed yet may start, within a budget, but claimed ones go first and evict it. Without these two
rules, workers with tight pools would wait for each other for ever.

Among the claimed ones, classes of requests take turns by the step.
"""

from functools import partial

from common.kvcache.pages import PagePool
from common.scheduler.batch import Batch, Samples
from common.scheduler.requests import RequestTable
from common.scheduler.reuse import Reuse, look_up, place
from common.scheduler.round_robin import RoundRobin
from common.scheduler.sequence import Sequence
from common.wire.info import Role
from common.wire.messages import Cause, Claim, Generate, Message, Offer, Prefill, Release
from common.wire.request_class import RequestClass
from kvtransfer.sender import FirstToken, KVSender, SenderSetup

UNCLAIMED_SHARE = 0.5
"""Of the pool."""

Queue = dict[int, Sequence]
"""By attempt, oldest first."""


def layer_group_ends(layers: int, layer_groups: int) -> tuple[int, ...]:
    """The layer counts that divide a forward pass into so many bands."""
    return tuple(sorted({layers * group // layer_groups for group in range(1, layer_groups)} - {0}))


class PrefillScheduler:
    """`layer_groups` are the layer counts after which a prompt's last chunk is offered in part."""

    role: Role = "prefill"

    def __init__(
        self,
        pool: PagePool,
        requests: RequestTable,
        leases: SenderSetup,
        layer_groups: tuple[int, ...],
    ) -> None:
        self._pool, self._requests, self._layer_groups = pool, requests, layer_groups
        self._enter = requests.observer.enter
        self.sender = KVSender(leases, self)
        self.resume_at: float | None = None
        self._urgent: dict[RequestClass, Queue] = {}
        """Waiting for pages, and claimed or in no need of a claim. No class is empty."""
        self._unclaimed: Queue = {}
        """Waiting for pages. An evicted prompt or a suspect is in no queue until it is claimed."""
        self._computing: Queue = {}
        """With pages, and chunks still to launch."""
        self._evictable: Queue = {}
        """With pages, and unclaimed."""
        self._evictions = 0
        self._round_robin = RoundRobin()

    def add(self, sequence: Sequence, order: Prefill | Generate, now: float) -> None:
        assert isinstance(order, Prefill)
        self._enter(sequence, "prefill_queue")
        if order.handoff:
            self._unclaimed[sequence.attempt] = sequence
            self.sender.open(sequence.attempt)
            # A suspect waits for its claim. If the decode worker refuses it, the router moves on,
            # and could not blame it for bringing this worker down.
            if sequence.suspect:
                self._unclaimed.pop(sequence.attempt, None)
        else:
            self._add_urgent(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._remove_urgent(sequence)
        for queue in self._unclaimed, self._computing, self._evictable:
            queue.pop(sequence.attempt, None)
        self.sender.close(sequence.attempt)
        self._requests.end(sequence)

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        if isinstance(message, Claim | Release):
            self.sender.receive(peer, message, now)
        if isinstance(message, Claim) and self._awaits_grammar(message.attempt):
            self._requests.send(peer, Offer(message.attempt, None))

    def schedule(self, batch: Batch, device_idle: bool, now: float) -> None:
        if self._schedule_claimed(batch):
            self._continue(batch, [s for s in self._computing.values() if self._is_evictable(s)])
            if self._unclaimed and not batch.full:
                self._start_unclaimed(batch)
        self._round_robin.note(batch)

    def sampled(self, samples: Samples) -> None:
        news, handoffs = Samples([], [], {}), self.sender.handoffs
        for row, sequence in enumerate(samples.sequences):
            first = FirstToken(samples.tokens[row], samples.logprobs.get(row))
            if handoff := handoffs.get(sequence.attempt):
                if handoff.first:  # After an eviction, the token that was already sent stands.
                    continue
                handoff.first, handoff.cached = first, sequence.cached
            if first.logprobs:
                news.logprobs[len(news.tokens)] = first.logprobs
            news.sequences.append(sequence)
            news.tokens.append(first.token)
        self._requests.emit(news)
        for sequence in news.sequences:
            if sequence.attempt not in handoffs:
                self.remove(sequence)

    def computed(self, batch: Batch, layers: int | None, now: float) -> None:
        for row, sequence in enumerate(batch.sequences):
            handoff = self.sender.handoffs.get(sequence.attempt)
            if not handoff or not batch.is_current(row):
                continue
            end = batch.step.starts[row] + batch.step.counts[row]
            if end == len(sequence.tokens) and layers is None:
                handoff.ready_pages, handoff.computed_at = self._pages_for(sequence), now
                self._enter(sequence, "wait_decode")
            elif end == len(sequence.tokens) and layers:
                handoff.ready_layers = layers
            elif layers is None:
                handoff.ready_pages = end // self._pool.page_size
            else:
                continue
            self.sender.offer(handoff)

    def tick(self, now: float) -> None:
        self.sender.tick(now)

    def unstarted(self) -> list[Sequence]:
        return [
            s
            for s in self._requests.sequences.values()
            if not s.block_table or self._is_evictable(s)
        ]

    def fault(self, now: float) -> str | None:
        return None

    def load(self, computing: bool) -> float:
        """A prompt has the whole device, so over time this is the share for which it is busy."""
        return float(computing)

    def counters(self) -> dict[str, float]:
        held = list(self._requests.sequences.values())  # The HTTP thread asks, so take a copy.
        waiting = sum(not sequence.block_table for sequence in held)
        return {"requests_waiting": waiting, "evictions": self._evictions}

    def unscheduled_tokens(self) -> int:
        return sum(
            len(s.tokens) - s.num_computed_tokens for s in list(self._requests.sequences.values())
        )

    def handoff_pages(self) -> dict[str, int]:
        return {"leased": self.sender.pages_leased()}

    # What the lessor reports

    def claimed(self, attempt: int) -> None:
        if not self._evictable.pop(attempt, None):
            waiting = self._unclaimed.pop(attempt, None)
            self._add_urgent(waiting or self._requests.sequences[attempt])

    def delivered(self, attempt: int) -> None:
        self.remove(self._requests.sequences[attempt])

    def abandoned(self, attempt: int) -> None:
        sequence = self._requests.sequences[attempt]
        self._requests.report(
            sequence, Cause.LOST, "the decode worker stopped claiming the request"
        )
        self.remove(sequence)

    def _awaits_grammar(self, attempt: int) -> bool:
        return attempt in self._requests.sequences and attempt not in self.sender.handoffs

    def _is_evictable(self, sequence: Sequence) -> bool:
        return sequence.attempt in self._evictable

    def _pages_for(self, sequence: Sequence) -> int:
        return self._pool.pages_for(len(sequence.tokens))

    def _add_urgent(self, sequence: Sequence) -> None:
        self._urgent.setdefault(sequence.request_class, {})[sequence.attempt] = sequence

    def _remove_urgent(self, sequence: Sequence) -> None:
        queue = self._urgent.get(sequence.request_class)
        if queue and queue.pop(sequence.attempt, None) and not queue:
            del self._urgent[sequence.request_class]

    def _schedule_claimed(self, batch: Batch) -> bool:
        """Returns False if one lacks pages. Those that come free are then kept for it.

        While it waits for a long prompt to be computed, a prompt of one chunk may still pass it.
        """
        begun = [s for s in self._computing.values() if not self._is_evictable(s)]
        blocked = False
        classes = dict.fromkeys([*(s.request_class for s in begun), *self._urgent])
        for each in self._round_robin.order(classes):
            self._continue(batch, [s for s in begun if s.request_class == each])
            while (queue := self._urgent.get(each)) and not batch.full:
                sequence = next(iter(queue.values()))
                if blocked and not self._may_pass(sequence, batch):
                    break
                if (reuse := self._make_room(sequence)) is None:
                    blocked = True
                    break
                self._remove_urgent(sequence)
                self._start(batch, sequence, reuse)
        return not blocked

    def _may_pass(self, sequence: Sequence, batch: Batch) -> bool:
        claimed = (s for s in self._computing.values() if not self._is_evictable(s))
        chunk = batch.limits.chunk_tokens
        return len(sequence.tokens) <= chunk and any(len(s.tokens) > chunk for s in claimed)

    def _start_unclaimed(self, batch: Batch) -> None:
        held = sum(map(self._pages_for, self._evictable.values()))
        while self._unclaimed and not batch.full:
            sequence = next(iter(self._unclaimed.values()))
            held += self._pages_for(sequence)
            reuse = look_up(self._pool, sequence)
            if self._shortage(sequence, reuse) > 0 or held > self._pool.total * UNCLAIMED_SHARE:
                return
            self._evictable[sequence.attempt] = self._unclaimed.pop(sequence.attempt)
            self._start(batch, sequence, reuse)

    def _start(self, batch: Batch, sequence: Sequence, reuse: Reuse) -> None:
        self._enter(sequence, "prefill")
        transferred = sequence.attempt in self.sender.handoffs
        place(self._pool, sequence, reuse, partial(self._placed, sequence), transferred)
        if sequence.attempt in self._computing:
            self._continue(batch, [sequence])

    def _placed(self, sequence: Sequence) -> None:
        """Its cached pages are in the pool, and can be read while the others are computed."""
        self._computing[sequence.attempt] = sequence
        if handoff := self.sender.handoffs.get(sequence.attempt):
            handoff.source = sequence.block_table
            handoff.ready_pages = sequence.num_computed_tokens // self._pool.page_size
            if handoff.ready_pages:
                self.sender.offer(handoff)

    def _continue(self, batch: Batch, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not batch.full and batch.add_chunk(sequence):
                del self._computing[sequence.attempt]
                if sequence.attempt in self.sender.handoffs:
                    batch.step.layer_groups = self._layer_groups

    def _shortage(self, sequence: Sequence, reuse: Reuse) -> int:
        """How many more pages would have to be free for it to start."""
        return self._pages_for(sequence) - reuse.held - self._pool.free

    def _make_room(self, sequence: Sequence) -> Reuse | None:
        """What the cache has of it, if it can start. Evicts unclaimed prompts, newest first."""
        reuse = look_up(self._pool, sequence)
        if (shortage := self._shortage(sequence, reuse)) <= 0:
            return reuse
        idle = [s for s in self._evictable.values() if s.block_table and s.block_table.users == 1]
        if sum(map(self._pages_for, idle)) < shortage:
            return None
        while idle and not self._pool.saving:
            self._evict(idle.pop())
            reuse = look_up(self._pool, sequence)
            if self._shortage(sequence, reuse) <= 0:
                return reuse
        return None

    def _evict(self, sequence: Sequence) -> None:
        del self._evictable[sequence.attempt]
        self._computing.pop(sequence.attempt, None)
        handoff = self.sender.handoffs[sequence.attempt]
        handoff.source, handoff.ready_pages, handoff.ready_layers = None, 0, 0
        sequence.drop_pages()
        self._evictions += 1
        self._enter(sequence, "prefill_queue")
