"""Loads a new sequence's prefix from the KV store into the host tier, before the sequence queues.

From there on it is a hit in the host tier like any other, so neither role knows of the store. If
the load misses, fails or takes as long as computing would, the sequence queues with what has come.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, islice, takewhile

from common.kvcache.pages import PagePool
from common.kvcache.resume import first_needed, resume_keys, snapshot_keys, window_keys
from common.kvcache.store import FIND_SECONDS, StoreTier
from common.scheduler.batch import Batch
from common.scheduler.reuse import look_up
from common.scheduler.sequence import Sequence
from common.step import BAD_TOKEN
from common.wire.prefix import Key, reusable_pages

LONGEST_WAIT = 15.0
"""For a prefix, and also the wait where the time to compute it is not known or does not count."""
HOST_SHARE = 0.75
"""The most of the host tier that waiting sequences may pin. Saves need the rest."""


@dataclass(eq=False)
class _Fetch:
    sequence: Sequence
    queue: Callable[[], None] | None
    """None once it has been called."""
    deadline: float
    lacking: deque[Key] | None = None
    """The keys that the pool lacks and that are not pinned yet. None until the store answers."""
    size: int = 0
    """How many those were at first."""
    tokens: int = 0
    """What they save."""
    has_room: bool = False
    pinned: dict[Key, int] = field(default_factory=dict)
    """It keeps its slots in the host tier until the sequence has pages."""


class Prefetcher:
    def __init__(self, pool: PagePool, store: StoreTier, backlog: Callable[[], int]) -> None:
        """`backlog` gives the prompt tokens that the worker has yet to compute."""
        assert pool.cache
        self._pool, self._cache, self._store, self._backlog = pool, pool.cache, store, backlog
        self._room = max(1, int(store.host.total * HOST_SHARE))
        self._fetches: list[_Fetch] = []

    def add(self, sequence: Sequence, queue: Callable[[], None], now: float) -> None:
        """Call `queue` when the sequence should wait no longer, which may be at once."""
        store, size = self._store, self._pool.page_size
        if not store.up or not store.is_faster(1, size, now):
            return queue()
        cached = len(look_up(self._pool, sequence).found)
        keys = sequence.keys[: reusable_pages(len(sequence.tokens), size)]
        if cached == len(keys):
            return queue()
        telling = self._telling_keys(sequence, keys, cached)
        asked = [key for key in telling if not self._cache.has(key)]
        fetch = _Fetch(sequence, queue, now + LONGEST_WAIT)
        self._fetches.append(fetch)
        store.find(asked, partial(self._found, fetch, keys, asked), now)

    def stepped(self, batch: Batch) -> None:
        if 2 * batch.prompt_tokens > len(batch.step.tokens):
            self._store.computing.add(batch.seconds, len(batch.step.tokens))

    def withdraw(self, batch: Batch, tokens: list[int]) -> None:
        """Remove from the store the pages of the rows whose logits are not numbers.

        If one of them is the cause, it would sicken every worker that loaded it.
        """
        footprint, names = self._pool.footprint, set[Key]()
        for row in compress(batch.step.samples, (token == BAD_TOKEN for token in tokens)):
            keys = batch.sequences[row].keys
            names.update(keys, window_keys(footprint, keys, range(len(keys))))
            for blocks in batch.block_tables[row].resume_points:
                if blocks <= len(keys):
                    names.update(snapshot_keys(footprint, keys[blocks - 1]))
        self._store.remove(sorted(names))

    def tick(self, now: float) -> None:
        self._store.tick(now)
        self._advance(now)

    def _telling_keys(self, sequence: Sequence, keys: list[Key], cached: int) -> list[Key]:
        """Those that tell how far the store can take it. A snapshot's first page stands for all."""
        footprint = self._pool.footprint
        seen = first_needed(footprint, cached, footprint.first_kept(len(sequence.tokens)))
        snapshots = [s for key in keys[cached:] for s in islice(snapshot_keys(footprint, key), 1)]
        return [*keys[cached:], *window_keys(footprint, keys, range(seen, len(keys))), *snapshots]

    def _found(
        self, fetch: _Fetch, keys: list[Key], asked: list[Key], held: list[bool], now: float
    ) -> None:
        if fetch.queue and not fetch.sequence.ended:
            cached = len(look_up(self._pool, fetch.sequence).found)
            blocks, needed = self._longest(fetch.sequence, keys, set(compress(asked, held)))
            fetch.lacking = deque(needed if blocks > cached else ())
            fetch.size, fetch.tokens = len(needed), (blocks - cached) * self._pool.page_size
            compute = self._store.computing.seconds
            if fetch.lacking and compute and not self._store.always:
                # Waiting costs nothing for as long as the prompts ahead of it are computed.
                patience = max(FIND_SECONDS, compute * max(fetch.tokens, self._backlog()))
                fetch.deadline = min(fetch.deadline, now + patience)
        self._advance(now)

    def _longest(
        self, sequence: Sequence, keys: list[Key], stored: set[Key]
    ) -> tuple[int, list[Key]]:
        """The most blocks that it can go on after, and the keys for that which the pool lacks."""

        def has(key: Key) -> bool:
            return key in stored or self._cache.has(key)

        footprint, in_pool = self._pool.footprint, self._cache.pages
        kept_from = footprint.first_kept(len(sequence.tokens))
        full = [*takewhile(has, keys)]
        absent = [block for block, key in enumerate(full) if key not in in_pool]
        for blocks in range(len(full), 0, -1):
            while absent and absent[-1] >= blocks:
                absent.pop()
            first = first_needed(footprint, blocks, kept_from)
            telling = (blocks - first) * footprint.window_width + 1
            if all(map(has, islice(resume_keys(footprint, keys, blocks, first), telling))):
                side = [k for k in resume_keys(footprint, keys, blocks, first) if k not in in_pool]
                if len(absent) + len(side) <= self._room:
                    return blocks, [keys[block] for block in absent] + side
        return 0, []

    def _advance(self, now: float) -> None:
        for fetch in [f for f in self._fetches if f.sequence.ended or f.sequence.block_table]:
            self._store.host.unpin(fetch.pinned)
            self._fetches.remove(fetch)
            fetch.queue = None
        room = self._room - sum(fetch.size for fetch in self._fetches if fetch.has_room)
        for fetch in self._fetches:
            if fetch.queue and fetch.lacking and not fetch.has_room and fetch.size <= room:
                fetch.has_room, room = True, room - fetch.size
            if fetch.queue and not self._should_wait(fetch, now):
                queue, fetch.queue, fetch.size = fetch.queue, None, len(fetch.pinned)
                queue()
        self._fetches = [fetch for fetch in self._fetches if fetch.queue or fetch.pinned]
        loadable = [fetch for fetch in self._fetches if fetch.queue and fetch.has_room]
        if loadable and not self._store.loading:
            self._load(min(loadable, key=lambda fetch: len(fetch.lacking or ())), now)

    def _should_wait(self, fetch: _Fetch, now: float) -> bool:
        """It first pins what has come to the host tier, which another sequence may have loaded."""
        store, lacking = self._store, fetch.lacking
        while fetch.has_room and lacking and self._cache.has(lacking[0]):
            fetch.pinned |= store.host.pin([lacking.popleft()])
        if now >= fetch.deadline or not store.up:
            return False
        return lacking is None or (bool(lacking) and store.is_faster(fetch.size, fetch.tokens, now))

    def _load(self, fetch: _Fetch, now: float) -> None:
        def loaded(held: list[bool], now: float) -> None:
            if not all(held):
                fetch.deadline = now
            self._advance(now)

        absent = (key for key in fetch.lacking or () if not self._cache.has(key))
        if keys := list(islice(absent, self._store.batch_pages)):
            self._store.load(keys, loaded, now)
