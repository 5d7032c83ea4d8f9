"""Reads one rank's KV heads from a prefill worker, whatever the two workers' --tp-size.

If a source rank holds exactly this rank's heads, its pages go straight into the pool. Otherwise
they go whole into a slot of a staging buffer, and the heads are sliced from there. Slicing on the
wire would take one transfer for each token. Like a page, a slot is reused only when the read into
it has ended.
"""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvtransfer.handoff import Read
from kvtransfer.ranges import ByteRange, split_blocks
from kvtransfer.reader import Ended, PageReader

SLOTS = 8
SLOT_BYTES = 16 << 20
SLOTS_PER_PEER = 2
"""For each source rank, one slot fills while the other is emptied. One source worker never gets
more than half of all slots, so that a frozen one cannot block the others."""

log = logging.getLogger(__name__)


class HeadSource(NamedTuple):
    """A prefill rank that holds some of the KV heads that this rank needs."""

    rank: int
    heads: int
    """How many that rank holds."""
    theirs: slice
    """Those that are needed, counted among that rank's."""
    ours: slice
    """The same, counted among the reader's."""


def held_heads(heads: int, rank: int, size: int) -> range:
    """Which of a page's `heads` a rank holds. With more ranks than heads, neighbours share one."""
    first = rank * heads // size
    return range(first, first + max(1, heads // size))


def sources(heads: int, wanted: range, size: int, turn: int) -> list[HeadSource]:
    """Where to get the `wanted` heads from `size` ranks. `turn` picks among a head's replicas."""
    if heads % size and size % heads:
        raise ValueError(f"{size} ranks cannot hold {heads} KV heads")
    each, replicas = max(1, heads // size), max(1, size // heads)
    found = []
    for part in range(wanted.start // each, -(-wanted.stop // each)):
        first = part * each
        start, stop = max(first, wanted.start), min(first + each, wanted.stop)
        theirs = slice(start - first, stop - first)
        ours = slice(start - wanted.start, stop - wanted.start)
        found.append(HeadSource(part * replicas + turn % replicas, each, theirs, ours))
    return found


def allocate_staging(device: torch.device) -> Tensor:
    """Call this before the pool takes what is left. Host memory costs nothing until it is used."""
    return torch.empty(SLOTS, SLOT_BYTES, dtype=torch.uint8, device=device)


class StagingBuffer:
    """It sees the pool as rows, each of which is one token's keys or values in one layer."""

    def __init__(self, pool: Tensor, slots: Tensor) -> None:
        self.slots, self.head_bytes = slots, pool.shape[-1] * pool.itemsize
        self.offsets = [slot.data_ptr() - pool.data_ptr() for slot in slots]
        """Where each slot begins, counted from the start of the pool as reads are."""
        self._word = torch.int64 if self.head_bytes % 8 == 0 else torch.uint8
        self._rows = pool.view(self._word).flatten(0, -3)
        # Not the runner's, on which a copy would wait for whole steps.
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def place(self, slot: int, source: HeadSource, runs: Sequence[ByteRange]) -> None:
        """The slot holds these runs of the source's rows, end to end. Waits for the copies."""
        rows = sum(run.length for run in runs)
        arrived = self.slots[slot, : rows * source.heads * self.head_bytes].view(self._word)
        needed = arrived.view(rows, source.heads, -1)[:, source.theirs]
        with torch.cuda.stream(self._stream):
            for run, part in zip(runs, needed.split([run.length for run in runs]), strict=True):
                self._rows[run.destination : run.destination + run.length, source.ours] = part
        if self._stream:
            self._stream.synchronize()


@dataclass(eq=False)
class _Whole:
    """A read that has been divided into pieces."""

    read: Read
    ended: Ended
    most_slots: int
    """How many slots its source worker may have at once."""
    pieces: int = 0
    """How many have not ended."""
    failed: bool = False


@dataclass(eq=False)
class _Piece:
    """What one slot takes from one rank."""

    whole: _Whole
    source: HeadSource
    runs: list[ByteRange]
    """Counted in rows."""
    slot: int | None = None


class Resharder:
    """For `rank`, of the `size` that divide the `heads` of a page."""

    def __init__(
        self,
        reader: PageReader,
        staging: StagingBuffer,
        heads: int,
        rank: int = 0,
        size: int = 1,
    ) -> None:
        self._reader, self._staging, self._heads, self._size = reader, staging, heads, size
        self._held = held_heads(heads, rank, size)
        self._free = list(range(len(staging.slots)))
        self._taken: Counter[str] = Counter()
        self._waiting: dict[str, deque[_Piece]] = {}
        """The pieces that wait for a slot. This and `_taken` are by source worker."""
        self._turn = rank
        self._lock = threading.Lock()

    def start(self, read: Read, ended: Ended) -> None:
        """`ended` is called once, on any thread, when nothing more will be written."""
        if len(read.pools) == 1 and len(self._held) == self._heads:  # Both hold whole pages.
            return self._reader.start(read, read.pools[0], read.blocks, ended)
        # This spreads reads over a head's replicas: by rank, and from one read to the next.
        self._turn += self._size
        try:
            found = sources(self._heads, self._held, len(read.pools), self._turn)
        except ValueError as error:
            log.error("cannot read from %s: %s", read.segment, error)
            return ended(False)
        row = self._heads * self._staging.head_bytes
        runs = [ByteRange(a // row, b // row, length // row) for a, b, length in read.blocks]
        row = found[0].heads * self._staging.head_bytes  # As a source rank holds it.
        if len(found) == 1 and found[0].heads == len(self._held):
            blocks = [ByteRange(a * row, b * row, length * row) for a, b, length in runs]
            return self._reader.start(read, read.pools[found[0].rank], blocks, ended)
        slots, slot_bytes = self._staging.slots.shape
        whole = _Whole(read, ended, min(SLOTS_PER_PEER * len(found), slots // 2))
        groups = _packed(runs, slot_bytes // row)
        pieces = [_Piece(whole, source, group) for group in groups for source in found]
        whole.pieces = len(pieces)
        with self._lock:
            self._waiting.setdefault(read.segment, deque()).extend(pieces)
        self._hand_out_slots()

    def _hand_out_slots(self) -> None:
        while piece := self._next_piece():
            if piece.slot is None:
                self._settle(piece.whole, False)
            else:
                self._read_into_slot(piece, piece.slot)

    def _next_piece(self) -> _Piece | None:
        """The next piece, with a slot unless it is cancelled. Source workers take turns."""
        with self._lock:
            for worker, queue in self._waiting.items():
                if not queue[0].whole.read.cancelled:
                    if not self._free or self._taken[worker] >= queue[0].whole.most_slots:
                        continue
                    queue[0].slot = self._free.pop()
                    self._taken[worker] += 1
                piece = self._waiting.pop(worker).popleft()
                if queue:
                    self._waiting[worker] = queue
                return piece
        return None

    def _read_into_slot(self, piece: _Piece, slot: int) -> None:
        row, offset = piece.source.heads * self._staging.head_bytes, self._staging.offsets[slot]
        starts = accumulate((run.length for run in piece.runs), initial=0)
        blocks = [
            ByteRange(run.source * row, offset + start * row, run.length * row)
            for run, start in zip(piece.runs, starts, strict=False)
        ]
        read, ended = piece.whole.read, partial(self._empty_slot, piece, slot)
        self._reader.start(read, read.pools[piece.source.rank], blocks, ended)

    def _empty_slot(self, piece: _Piece, slot: int, ok: bool) -> None:
        try:
            if ok:
                self._staging.place(slot, piece.source, piece.runs)
        except RuntimeError:
            log.exception("cannot copy staged pages into the pool")
            ok = False
        with self._lock:
            self._free.append(slot)
            self._taken -= Counter([piece.whole.read.segment])
        self._settle(piece.whole, ok)
        self._hand_out_slots()

    def _settle(self, whole: _Whole, ok: bool) -> None:
        """One of its pieces has ended. If that one failed, the others need not be read."""
        with self._lock:
            if not ok:
                whole.failed = whole.read.cancelled = True
            whole.pieces -= 1
            over = not whole.pieces
        if over:
            whole.ended(not whole.failed)


def _packed(runs: Sequence[ByteRange], most: int) -> Iterator[list[ByteRange]]:
    """In groups of up to `most` rows."""
    group: list[ByteRange] = []
    rows = 0
    for run in split_blocks(runs, most):
        if rows + run.length > most:
            yield group
            group, rows = [], 0
        group.append(run)
        rows += run.length
    yield group
