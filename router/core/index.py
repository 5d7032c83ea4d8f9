"""The router's index of the workers' prefix caches, built from their messages.

It only informs routing. A worker looks each prompt up itself, so a wrong entry only costs time.

A key stands for its page and all before it, and workers evict a sequence from its end. So the last
key found gives a worker's whole prefix, and the index may forget earlier ones.
"""

from collections.abc import Collection, Iterable
from itertools import count, islice
from typing import NamedTuple

from common.wire.messages import HEARTBEAT_SECONDS, CacheChanges
from common.wire.prefix import Key

REPAIR_SECONDS = 1.0
"""The least time between two requests for one worker's whole list."""
REPAIRS_PER_HEARTBEAT = 16
"""Over all workers. Without a limit, a new router in a large fleet would only be reading lists."""
MAX_EXPECTED_KEYS = 32


class Level(NamedTuple):
    """A prefix, and a bit for each worker whose longest cached or expected prefix it is."""

    tokens: int
    key: Key
    bits: int


class _Table:
    """By key, a bit for each worker with that page. Split up, as one huge dict resizes slowly."""

    def __init__(self) -> None:
        self.parts: list[dict[Key, int]] = [{} for _ in range(256)]

    def mark(self, keys: Iterable[Key], bit: int) -> None:
        parts = self.parts
        for key in keys:
            part = parts[key[0]]
            part[key] = part[key] | bit if key in part else bit

    def unmark(self, keys: Iterable[Key], bit: int) -> None:
        parts, others = self.parts, ~bit
        for key in keys:
            part = parts[key[0]]
            if left := part.pop(key, 0) & others:
                part[key] = left


class WorkerPages:
    """One worker's part of the index."""

    def __init__(self, table: _Table, slot: int) -> None:
        self._table = table
        self.slot = slot
        self.held_bit = 1 << 2 * slot
        self.expected_bit = self.held_bit << 1
        self.bits = self.held_bit | self.expected_bit
        self.keys: dict[Key, None] = {}
        """Oldest first."""
        self.serial = 0
        self.missed = 0
        """The serial of the last message of changes that is known to be lost, or 0."""
        self.repair_at = 0.0
        self.expected: dict[int, list[Key]] = {}

    def expect(self, attempt: int, keys: list[Key]) -> None:
        """An attempt will add these pages. A few of their keys are enough to route similar prompts
        to the same worker."""
        if keys:
            sample = self.expected[attempt] = keys[:: -1 - (len(keys) - 1) // MAX_EXPECTED_KEYS]
            self._table.mark(sample, self.expected_bit)

    def settle(self, attempt: int) -> None:
        """Stop expecting the attempt's pages: the worker has announced them, or never will."""
        if sample := self.expected.pop(attempt, None):
            self._table.unmark(sample, self.expected_bit)

    def touch(self, key: Key) -> None:
        """Workers do not announce hits, so the router keeps what it uses from being forgotten."""
        if key in self.keys:
            self.keys[key] = self.keys.pop(key)


class CacheIndex:
    def __init__(self, max_pages: int) -> None:
        self.max_pages = max_pages
        self.pages = 0
        """A page counts once for each worker that holds it."""
        self._table = _Table()
        self._workers: dict[int, WorkerPages] = {}
        self._partial: set[WorkerPages] = set()
        """The workers for which the index may have a page without the pages before it."""
        self._repairs = 0
        self._count_repairs_until = 0.0

    def add_worker(self) -> WorkerPages:
        slot = next(slot for slot in count() if slot not in self._workers)
        worker = self._workers[slot] = WorkerPages(self._table, slot)
        return worker

    def remove_worker(self, worker: WorkerPages) -> None:
        self._drop(worker, list(worker.keys))
        for attempt in list(worker.expected):
            worker.settle(attempt)
        self._partial.discard(worker)
        del self._workers[worker.slot]

    def apply(self, worker: WorkerPages, changes: CacheChanges) -> None:
        """Changes after a lost message are applied too: most of the index is still right."""
        # A whole list may repeat the last serial.
        if changes.serial < (worker.serial if changes.whole else worker.serial + 1):
            return
        if changes.whole:
            self._drop(worker, list(worker.keys))
            if changes.serial >= worker.missed:
                worker.missed = 0
                self._partial.discard(worker)
        else:
            self.hear_of(worker, changes.serial - 1)
            self._drop(worker, changes.removed)
        worker.serial = changes.serial
        self._add(worker, changes.added)

    def hear_of(self, worker: WorkerPages, serial: int) -> None:
        """The worker has sent every change up to this one."""
        if serial > worker.serial:
            worker.missed = max(worker.missed, serial)
            self._partial.add(worker)

    def take_repair(self, worker: WorkerPages, now: float) -> bool:
        """Whether to ask the worker for its whole list now."""
        if not worker.missed or now < worker.repair_at:
            return False
        if now >= self._count_repairs_until:
            self._repairs, self._count_repairs_until = 0, now + HEARTBEAT_SECONDS
        if self._repairs >= REPAIRS_PER_HEARTBEAT:
            return False
        self._repairs += 1
        worker.repair_at = now + REPAIR_SECONDS
        return True

    def may_find(self, first: Key) -> bool:
        """Whether a sequence with this first page is worth hashing to its end."""
        return bool(self._partial) or first in self._table.parts[first[0]]

    def find(self, keys: list[Key], page_size: int) -> list[Level]:
        """The cached prefixes of a sequence, longest first. Each bit is in at most one of them."""
        parts, levels, seen = self._table.parts, [], 0
        pages, last = len(keys), None
        for key in reversed(keys):
            bits = parts[key[0]].get(key)
            if bits and bits != last:
                last = bits
                if new := bits & ~seen:
                    levels.append(Level(pages * page_size, key, new))
                    seen |= new
            pages -= 1
        return levels

    def _add(self, worker: WorkerPages, keys: list[Key]) -> None:
        if len(keys) > self.max_pages:
            keys = keys[len(keys) - self.max_pages :]
            self._partial.add(worker)
        before = len(worker.keys)
        worker.keys.update(dict.fromkeys(keys))
        self._table.mark(keys, worker.held_bit)
        self.pages += len(worker.keys) - before
        if self.pages > self.max_pages:
            self._shrink()

    def _shrink(self) -> None:
        """Cut the workers with the most pages to an equal number, a little below the limit so that
        this is seldom needed."""
        everyone = sorted(self._workers.values(), key=lambda each: len(each.keys))
        spare = min(max(8 * len(everyone), self.max_pages // 1024), self.max_pages // 8)
        room = self.max_pages - spare
        for done, worker in enumerate(everyone):
            excess = len(worker.keys) - room // (len(everyone) - done)
            if excess > 0:
                self._drop(worker, list(islice(worker.keys, excess)))
                self._partial.add(worker)
            room -= len(worker.keys)

    def _drop(self, worker: WorkerPages, keys: Collection[Key]) -> None:
        held, before = worker.keys, len(worker.keys)
        for key in keys:
            held.pop(key, None)
        self._table.unmark(keys, worker.held_bit)
        self.pages -= before - len(held)
