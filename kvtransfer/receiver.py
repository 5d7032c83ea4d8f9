"""The decode side of a hand-off, without I/O: claim, read what is offered, release, be confirmed.

Bytes may be used only after the confirmation, since the prefill worker may have reused the pages
while they were read. Each read is a user of its destination pages until it has ended, because a
cancelled read goes on writing: that is the quarantine.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from common.wire.messages import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    Cause,
    Claim,
    Confirm,
    Lease,
    Message,
    Offer,
    RankPool,
    Refuse,
    Release,
    ToDecode,
)
from kvtransfer.ranges import ByteRange, PageLayout, page_blocks

QUARANTINE_SECONDS = 60.0
"""A cancelled read that has not ended by then makes the worker unhealthy."""


class Pages(Protocol):
    """Pages of the local pool, which are not reused while anyone has retained them."""

    pages: list[int]

    def retain(self) -> None: ...

    def release(self) -> None: ...


@dataclass(eq=False)
class Read:
    """Blocks to copy from the pool at `base` in the process named `segment`."""

    segment: str
    base: int
    blocks: list[ByteRange]
    cancelled: bool = False
    """Tells the reader to begin no more blocks."""
    bytes_arrived: bool = False
    """Set by the reader after each block, and cleared by whoever watches progress."""
    pools: tuple[RankPool, ...] = ()
    """If the source has several ranks. `blocks` are then as if one pool had all their heads."""


@dataclass(eq=False)
class _Pull:
    attempt: int
    source: str
    destination: Pages
    lacking: int
    """How many of its last pages are to be read."""
    heard_at: float
    sent_at: float = 0.0
    answered: bool = False
    lease: Lease | None = None
    pages_asked: int = 0
    """The first so many pages were there or are asked for, and `layers_asked` of the others."""
    layers_asked: int = 0
    reads: set[Read] = field(default_factory=set)
    released_at: float | None = None
    cancelled_at: float | None = None


class ReceiverEvents(Protocol):
    def prefilled(self, attempt: int) -> None:
        """All its pages are on offer."""

    def pulled(self, confirm: Confirm) -> None: ...

    def pull_failed(self, attempt: int, cause: Cause, detail: str) -> None: ...


@dataclass(frozen=True)
class ReceiverSetup:
    layout: PageLayout
    compatibility: str
    progress_timeout: float
    send: Callable[[str, Message], None]
    start_read: Callable[[Read], None]


class KVReceiver:
    def __init__(self, setup: ReceiverSetup, outcomes: ReceiverEvents) -> None:
        self._setup, self._outcomes = setup, outcomes
        self._pulls: dict[int, _Pull] = {}
        self._reads: dict[Read, _Pull] = {}
        self._progress_at: dict[str, float] = {}
        """By segment with reads open. A read queued behind others that move is not stalled."""
        self.bytes_received = 0
        self.read_seconds = 0.0
        """For how long any read has been open, counted up to `_counted_to`."""
        self._counted_to = 0.0
        self.handoffs = 0
        self.tail_seconds = 0.0
        """Summed over hand-offs: from the end of the prefill to the confirmation's arrival."""

    def __len__(self) -> int:
        return len(self._pulls)

    def expect(self, compatibility: str) -> None:
        """After a change of weights, with no hand-off open."""
        self._setup = replace(self._setup, compatibility=compatibility)

    def pages_in_transfer(self) -> int:
        """Pages that cannot be taken back: those of open pulls, and those in quarantine."""
        return sum(self.pages_by_state().values())

    def pages_by_state(self) -> dict[str, int]:
        """The two parts of `pages_in_transfer`. Safe on any thread."""
        receiving = set(self._pulls.values())
        cancelled = set(self._reads.values()) - receiving
        return {
            "receiving": sum(pull.lacking for pull in receiving),
            "quarantined": sum(pull.lacking for pull in cancelled),
        }

    def begin(self, attempt: int, source: str, destination: Pages, cached: int, now: float) -> None:
        """Fill all but the first `cached` pages of `destination`, which must leave one."""
        lacking = len(destination.pages) - cached
        pull = _Pull(attempt, source, destination, lacking, heard_at=now, pages_asked=cached)
        self._pulls[attempt] = pull
        self._say(pull, now)

    def cancel(self, attempt: int) -> None:
        if pull := self._pulls.pop(attempt, None):
            for read in pull.reads:
                read.cancelled = True

    def receive(self, message: ToDecode, now: float) -> None:
        if not (pull := self._pulls.get(message.attempt)):
            return
        match message:
            case Offer(lease=lease):
                pull.heard_at, pull.answered = now, True
                if lease:
                    self._offered(pull, lease, now)
            case Confirm():
                self._confirmed(pull, message, now)
            case Refuse():
                self._fail(pull, message.cause, message.detail)

    def read_ended(self, read: Read, ok: bool, now: float) -> None:
        self.read_seconds += now - self._counted_to
        self._counted_to = now
        pull = self._reads.pop(read)
        pull.reads.remove(read)
        pull.destination.release()
        if ok:
            self._progress_at[read.segment] = now
            self.bytes_received += sum(block.length for block in read.blocks)
        if read.cancelled:
            return
        if ok:
            self._release_if_read(pull, now)
        else:
            self._fail(pull, Cause.TRANSFER, f"cannot read KV pages from {read.segment}")

    def tick(self, now: float) -> None:
        self._note_progress(now)
        for pull in list(self._pulls.values()):
            segment = pull.lease.segment if pull.lease and pull.reads else None
            silent = now - pull.heard_at > SILENCE_SECONDS
            if silent and not pull.answered:
                self._fail(pull, Cause.TRANSFER, f"{pull.source} does not answer claims")
            elif silent:
                self._fail(pull, Cause.LOST, f"{pull.source} no longer answers for this request")
            elif segment and now - self._progress_at[segment] > self._setup.progress_timeout:
                self._fail(pull, Cause.TRANSFER, f"reading KV pages from {segment} has stalled")
            elif now - pull.sent_at >= HEARTBEAT_SECONDS:
                self._say(pull, now)

    def fault(self, now: float) -> str | None:
        for read, pull in self._reads.items():
            if pull.cancelled_at is not None and now - pull.cancelled_at > QUARANTINE_SECONDS:
                return f"a cancelled read from {read.segment} has not ended; restart this worker"
        return None

    def _note_progress(self, now: float) -> None:
        self._progress_at = {read.segment: self._progress_at[read.segment] for read in self._reads}
        for read, pull in self._reads.items():
            if read.bytes_arrived:
                read.bytes_arrived, self._progress_at[read.segment] = False, now
            if read.cancelled and pull.cancelled_at is None:
                pull.cancelled_at = now

    def _offered(self, pull: _Pull, lease: Lease, now: float) -> None:
        layout, ours = self._setup.layout, pull.destination.pages
        if pull.lease and pull.lease.id != lease.id:
            return self._fail(pull, Cause.LOST, f"{pull.source} computed the prompt anew")
        if not _well_formed(lease, len(ours), layout.layers):
            return self._fail(pull, Cause.TRANSFER, f"{pull.source} offered impossible pages")
        pull.lease = pull.lease or lease
        start, end = pull.pages_asked, max(pull.pages_asked, lease.ready_pages)
        rest = range(pull.layers_asked, layout.layers)
        band = range(pull.layers_asked, lease.ready_layers)
        blocks = page_blocks(layout, lease.pages[start:end], ours[start:end], rest)
        blocks += page_blocks(layout, lease.pages[end:], ours[end:], band)
        if start < end == len(ours):
            self._outcomes.prefilled(pull.attempt)
        pull.pages_asked, pull.layers_asked = end, max(pull.layers_asked, lease.ready_layers)
        if blocks:
            first = pull.lease
            self._start(pull, Read(first.segment, first.base, blocks, pools=first.pools), now)
        self._release_if_read(pull, now)

    def _start(self, pull: _Pull, read: Read, now: float) -> None:
        if not self._reads:
            self._counted_to = now
        pull.destination.retain()
        pull.reads.add(read)
        self._reads[read] = pull
        self._progress_at.setdefault(read.segment, now)
        self._setup.start_read(read)

    def _release_if_read(self, pull: _Pull, now: float) -> None:
        whole = pull.pages_asked == len(pull.destination.pages)
        if whole and not pull.reads and pull.released_at is None:
            pull.released_at = now
            self._say(pull, now)

    def _confirmed(self, pull: _Pull, confirm: Confirm, now: float) -> None:
        if pull.released_at is not None and pull.lease and pull.lease.id == confirm.lease:
            del self._pulls[pull.attempt]
            self.handoffs += 1
            self.tail_seconds += confirm.held_seconds + now - pull.released_at
            self._outcomes.pulled(confirm)

    def _say(self, pull: _Pull, now: float) -> None:
        pull.sent_at = now
        if pull.lease and pull.released_at is not None:
            self._setup.send(pull.source, Release(pull.attempt, pull.lease.id))
        else:
            self._setup.send(pull.source, Claim(pull.attempt, self._setup.compatibility))

    def _fail(self, pull: _Pull, cause: Cause, detail: str) -> None:
        self.cancel(pull.attempt)
        self._outcomes.pull_failed(pull.attempt, cause, detail)


def _well_formed(lease: Lease, pages: int, layers: int) -> bool:
    return (
        len(lease.pages) == pages
        and max(lease.pages) < min((pool.pages for pool in lease.pools), default=lease.pool_pages)
        and lease.ready_pages <= pages
        and lease.ready_layers < layers
    )
