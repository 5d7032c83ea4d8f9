"""A prefill worker that also decodes, which routers ask of it while decode workers are full.

Such a request is computed and answered here, by a decode scheduler on the same pool. While it has
rows, they begin each step, and prompts for hand-offs get what is left of the ITL target. With no
such request, this is the plain prefill scheduler.

When streams and prompts wait for each other's pages, the streams go back to their routers.
"""

from common.kvcache.pages import PagePool
from common.scheduler.batch import Batch, Samples
from common.scheduler.requests import RequestTable
from common.scheduler.reuse import look_up
from common.scheduler.role import Order, RoleScheduler
from common.scheduler.sequence import Sequence, Status
from common.wire.messages import Cause, Pace, Prefill
from common.wire.request_class import PATIENCE_SECONDS
from kvtransfer.handoff import Transfer
from prefill_node.scheduler import PrefillScheduler

_PREFILL_STATUSES = Status.PREFILL_QUEUE, Status.PREFILL, Status.WAIT_DECODE
_WAITING_STATUSES = Status.DECODE_QUEUE, Status.RETRACTED
HEADROOM_TOKENS = 256
"""Prompts leave each stream the pages for so many more tokens."""


class DecodingPrefillScheduler(PrefillScheduler):
    def __init__(
        self, pool: PagePool, requests: RequestTable, transfer: Transfer, decode: RoleScheduler
    ) -> None:
        """`decode` must not draft tokens, since a step that verifies them takes no prompts."""
        super().__init__(pool, requests, transfer)
        self._decode = decode
        self._streams: list[Sequence] = []
        """The requests that are answered here, with their prompts computed or not."""
        self._waited: list[Sequence] = []
        """The streams and claimed prompts that lacked pages at the last review."""
        self._next_review = 0.0
        self._handed_back = 0

    def add(self, sequence: Sequence, order: Order) -> None:
        if isinstance(order, Prefill):
            super().add(sequence, order)
        else:
            self._decode.add(sequence, order)
            self._streams += sequence.with_forks

    def remove(self, sequence: Sequence) -> None:
        if sequence.status in _PREFILL_STATUSES:
            super().remove(sequence)
        else:
            self._decode.remove(sequence)

    def schedule(self, batch: Batch, device_idle: bool, now: float) -> None:
        if self._streams:
            if now >= self._next_review:
                self._next_review = now + PATIENCE_SECONDS
                self._review()
            self._streams = [sequence for sequence in self._streams if not sequence.ended]
            self._evict_for_streams()
            self._decode.schedule(batch, device_idle, now)
            if not (batch.sequences or device_idle) and any(s.block_table for s in self._streams):
                return  # They wait for the step in flight, and a prompt would stall them.
        super().schedule(batch, device_idle, now)
        if batch.step.decodes:
            batch.step.layer_groups = ()  # Such a step is too short for them to pay.

    def sampled(self, samples: Samples) -> None:
        if not self._streams:
            return super().sampled(samples)
        prompts, streams = Samples([], [], {}), Samples([], [], {})
        for row, sequence in enumerate(samples.sequences):
            part = prompts if sequence.status in _PREFILL_STATUSES else streams
            if row in samples.logprobs:
                part.logprobs[len(part.tokens)] = samples.logprobs[row]
            part.sequences.append(sequence)
            part.tokens.append(samples.tokens[row])
        super().sampled(prompts)
        self._decode.sampled(streams)

    def computed(self, batch: Batch, layers: int | None, now: float) -> None:
        super().computed(batch, layers, now)
        if layers is None:
            self._decode.computed(batch, layers, now)

    def unstarted(self) -> list[Sequence]:
        prompts = [s for s in super().unstarted() if s.status in (Status.NEW, *_PREFILL_STATUSES)]
        return prompts + self._decode.unstarted()

    def load(self, computing: bool) -> float:
        """Streams do not count, since they only use time that no prompt wanted."""
        prompts = not self._streams or bool(self._computing or self._claimed)
        return super().load(computing and prompts)

    def pace(self, router: bytes) -> Pace | None:
        return self._decode.pace(router)

    def counters(self) -> dict[str, float]:
        streams = self._decode.counters()
        return super().counters() | {
            "retractions": streams["retractions"],
            "preemptions": streams["preemptions"] + self._handed_back,
        }

    @property
    def _free(self) -> int:
        return self._pool.free - sum(self._headroom(s) for s in self._streams if s.block_table)

    def _headroom(self, stream: Sequence) -> int:
        tokens = min(stream.max_length - len(stream.tokens), HEADROOM_TOKENS)
        return self._pool.pages_for(tokens) * self._pool.footprint.block_pages

    def _review(self) -> None:
        """End the waits for pages that have lasted since the last review."""
        waiting = [s for s in self._streams if s.status in _WAITING_STATUSES]
        prompts = [next(iter(queue.values())) for queue in self._claimed.values()]
        before, self._waited = self._waited, waiting + prompts
        victims = [stream for stream in waiting if stream in before]
        shortage = max((self._shortage(s) for s in prompts if s in before), default=0)
        if shortage > 0:
            victims = waiting  # Or they would take the pages that come free.
            for stream in reversed(self._streams):
                if shortage > 0 and stream.block_table:
                    shortage -= stream.block_table.size + self._headroom(stream)
                    victims.append(stream)
        for choice in (choice for stream in victims for choice in reversed(stream.with_forks)):
            if not choice.ended:
                self._requests.report(choice, Cause.PREEMPTED, "hand-offs need the pages")
                self._decode.remove(choice)
                self._handed_back += 1

    def _shortage(self, prompt: Sequence) -> int:
        """The pages that it would lack even if only the streams had any."""
        tables = filter(None, (stream.block_table for stream in self._streams))
        held = {page for table in tables for page in table.pages + table.side_pages}
        left = self._pool.total - len(held) - (self._pool.free - self._free)
        reuse = look_up(self._pool, prompt, leased=True)
        return reuse.pages - len(held.intersection(reuse.found)) - left

    def _evict_for_streams(self) -> None:
        """A prompt that nobody has claimed gives up its pages before a stream has to."""
        lacking = self._pool.free_blocks < len(self._streams) and not self._pool.saving
        if lacking and (idle := self._idle_unclaimed()):
            self._evict(idle[-1])
