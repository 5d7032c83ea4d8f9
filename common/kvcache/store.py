"""The cache's third tier: the KV store, a pool of host memory that all workers share.

It lies behind the host tier. Pages are uploaded from that tier's slots and loaded into them, so no
page of the pool ever waits for the store, and a load that misses leaves nothing to undo.
Like the rest of the cache it does no I/O: `start` carries its jobs out.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count, islice
from math import inf
from typing import Literal, NamedTuple

from msgspec.structs import replace

from common.kvcache.prefix import HostTier
from common.wire.footprint import Footprint
from common.wire.info import Compatibility
from common.wire.messages import StoreChanges, StoreState
from common.wire.prefix import KEY_BYTES, Key

FIND_SECONDS = 0.5
"""A store that leaves a lookup unanswered for so long counts as down until it answers."""
PROBE_SECONDS = 0.5
REMEASURE_SECONDS = 10.0
"""A store that was too slow gets another try after so long."""
UNMEASURED_COST = 0.25
MOST_COST = 0.95
"""What routers are told at most if pages are always loaded. 1 would say that they never are."""
CHECK_KEYS = 4096
MOST_REMOVALS = 1024
"""So many jobs that remove pages may wait while the store is away."""


class StoreJob(NamedTuple):
    kind: Literal["find", "load", "save", "remove", "clear"]
    space: str
    """Stands for all that decides a page's bytes and is not in its key."""
    keys: list[bytes]
    slots: list[int]
    """To load or save: each key's slot in the host tier. Nothing writes there once it has ended."""


class StoreAnswer(NamedTuple):
    held: list[bool]
    """For each key: whether it was found, loaded or saved. One that was removed is not held."""
    pages: int
    """How many pages the store has room for."""
    instance: int = 0
    """Changes when the store restarts."""


StoreEnded = Callable[[StoreAnswer | None, float], None]
"""Takes None if the job failed, and the time. For the engine loop to call, never within `start`."""
Outcome = Callable[[list[bool], float], None]


@dataclass
class Rate:
    """Seconds for each unit of recent work. It is a least-squares fit, so large samples count for
    most, in which the fixed costs matter least."""

    _products: float = 0.0
    _squares: float = 0.0

    def add(self, seconds: float, units: int) -> None:
        self._products = 0.9 * self._products + seconds * units
        self._squares = 0.9 * self._squares + units * units

    @property
    def seconds(self) -> float | None:
        return self._products / self._squares if self._products else None


@dataclass
class StoreTotals:
    pages_loaded: int = 0
    pages_missed: int = 0
    pages_saved: int = 0
    pages_dropped: int = 0
    load_seconds: float = 0.0
    failures: int = 0


class StoreTier:
    """It has one load and one save in flight, of up to `batch_pages` each. Pages are loaded when
    that is faster than computing them, or `always`. Only workers with the same `layout` and weights
    share pages."""

    def __init__(
        self,
        host: HostTier,
        layout: str,
        batch_pages: int,
        start: Callable[[StoreJob, StoreEnded], None],
        always: bool = False,
    ) -> None:
        self.host, self.always, self._start = host, always, start
        self.space = self._layout = layout
        self.batch_pages = max(1, min(batch_pages, host.total // 4))
        host.on_saved = self._offer
        self.totals = StoreTotals()
        self.computing = Rate()
        """For a prompt token."""
        self.loading = False
        self._load_rate, self._measured_at = Rate(), -inf
        self._last: StoreAnswer | None = None
        """None if the last job failed."""
        self._finds: dict[int, float] = {}
        """When each unanswered lookup began."""
        self._numbers, self._now, self._probed_at = count(), 0.0, -inf
        self._offered: dict[Key, None] = {}
        """Pages of the host tier that the store may lack."""
        self._lacking: dict[Key, None] = {}
        self._removals: deque[StoreJob] = deque(maxlen=MOST_REMOVALS)
        self._writing = False
        self._stale = False
        """Whether it still holds pages from before a flush."""
        self._on_cleared: list[Callable[[bool], None]] = []
        self._changes: dict[Key, bool] = {}
        self._cleared = False

    @property
    def up(self) -> bool:
        waited = self._now - min(self._finds.copy().values(), default=inf)  # Metrics ask too.
        answers = self._last is not None and (self.always or waited < FIND_SECONDS)
        return answers and not self._stale

    @property
    def pending(self) -> int:
        """How many pages may yet be uploaded. A batch in flight counts as one."""
        return len(self._offered) + len(self._lacking) + self._writing

    def is_faster(self, pages: int, tokens: int, now: float) -> bool:
        """Whether to load so many pages in place of computing so many tokens. In doubt it loads,
        which measures the store, and makes a new worker warm."""
        load, compute = self._load_rate.seconds, self.computing.seconds
        if self.always or not load or not compute or now - self._measured_at > REMEASURE_SECONDS:
            return True
        return pages * load < tokens * compute

    def cost(self, page_size: int) -> float:
        """The time to load a page, over the time to compute it."""
        load, compute = self._load_rate.seconds, self.computing.seconds
        return load / (compute * page_size) if load and compute else UNMEASURED_COST

    def find(self, keys: list[Key], done: Outcome, now: float) -> None:
        """The store takes this as a use of those that it has."""

        def found(held: list[bool], now: float) -> None:
            del self._finds[number]
            done(held, now)

        self._finds[number := next(self._numbers)] = now
        self._run(StoreJob("find", self.space, keys, []), found)

    def load(self, keys: list[Key], done: Outcome, began: float) -> None:
        """Into the host tier. It does nothing while that has no slots to spare."""
        if not (filling := self.host.fill(keys)):
            return
        slots, filled = filling

        def loaded(held: list[bool], now: float) -> None:
            self.loading, totals = False, self.totals
            totals.pages_loaded += sum(held)
            totals.pages_missed += len(held) - sum(held)
            totals.load_seconds += now - began
            if all(held):
                if now - self._measured_at > REMEASURE_SECONDS:
                    self._load_rate = Rate()
                self._load_rate.add(now - began, len(held))
                self._measured_at = now
            filled(held)
            done(held, now)

        self.loading = True
        self._run(StoreJob("load", self.space, keys, slots), loaded)

    def remove(self, keys: list[Key]) -> None:
        """Take these pages out of the store, now or when it is back."""
        for at in range(0, len(keys), CHECK_KEYS):
            self._removals.append(StoreJob("remove", self.space, keys[at : at + CHECK_KEYS], []))
        if self.up:
            self._write()

    def clear(self, done: Callable[[bool], None]) -> None:
        """Empty the whole store. If that fails it is tried again, and until then not used."""
        self._stale = True
        self._on_cleared.append(done)
        self._write()

    def set_weights(self, weights: Compatibility) -> None:
        """While the other tiers are empty. The pages of earlier weights age out of the store."""
        self.space = f"{replace(weights, transport='').digest()}/{self._layout}"
        self._offered, self._lacking, self._changes = {}, {}, {}

    def tick(self, now: float) -> None:
        self._now = now
        if now - self._probed_at >= PROBE_SECONDS and not self._finds:
            self._probed_at = now
            self.find([], lambda held, now: self._write(), now)

    def stats(self, footprint: Footprint) -> dict[str, float]:
        """May be called from any thread."""
        totals, tokens = self.totals, footprint.as_tokens
        return {
            "store_up": int(self.up),
            "store_load_cost": self.cost(footprint.page_size),
            "store_pending_tokens": tokens(self.pending),
            "store_loaded_tokens": tokens(totals.pages_loaded),
            "store_missed_tokens": tokens(totals.pages_missed),
            "store_saved_tokens": tokens(totals.pages_saved),
            "store_dropped_tokens": tokens(totals.pages_dropped),
            "store_load_seconds": totals.load_seconds,
            "store_failures": totals.failures,
        }

    # For routers

    def state(self, page_size: int) -> StoreState | None:
        if not self._last or not self.up:
            return None
        cost = min(self.cost(page_size), MOST_COST if self.always else 1.0)
        return StoreState(f"{self.space}/{self._last.instance}", self._last.pages, cost)

    def take_changes(self, page_size: int) -> StoreChanges | None:
        if not (self._changes or self._cleared) or not (state := self.state(page_size)):
            return None
        changes, cleared = self._changes, self._cleared
        self._changes, self._cleared = {}, False
        held = [key for key, there in changes.items() if there]
        return StoreChanges(state, held, [key for key in changes if not changes[key]], cleared)

    # Writing

    def _offer(self, keys: Iterable[Key]) -> None:
        """Pages that come while the store is down wait for it, as many as the host tier holds."""
        self._offered.update(dict.fromkeys(keys))
        for queue in self._offered, self._lacking:
            self.totals.pages_dropped += len(_take(queue, len(queue) - self.host.total))
        if self.up:
            self._write()

    def _write(self) -> None:
        """One job at a time, so that no upload from before a flush lands after it."""
        if self._writing:
            return
        if self._stale:
            self._writing = True
            return self._run(StoreJob("clear", self.space, [], []), self._was_cleared)
        if self.up and self._removals:
            return self._remove(self._removals.popleft())
        while self.up and self._lacking and not self._writing:
            self._save(_take(self._lacking, self.batch_pages))
        if self.up and self._offered and not self._writing:
            self._check(_take(self._offered, CHECK_KEYS))

    def _check(self, keys: list[Key]) -> None:
        def checked(held: list[bool], now: float) -> None:
            self._lacking.update(
                {k: None for k, there in zip(keys, held, strict=True) if not there}
            )
            self._writing = False
            self._write()

        self._writing = True
        self._run(StoreJob("find", self.space, keys, []), checked)

    def _save(self, keys: list[Key]) -> None:
        def saved(held: list[bool], now: float) -> None:
            self.host.unpin(slots)
            self.totals.pages_saved += sum(held)
            self.totals.pages_dropped += len(held) - sum(held)
            self._writing = False
            self._write()

        slots = self.host.pin(keys)
        self.totals.pages_dropped += len(keys) - len(slots)
        if slots:
            self._writing = True
            self._run(StoreJob("save", self.space, [*slots], [*slots.values()]), saved)

    def _remove(self, job: StoreJob) -> None:
        def removed(held: list[bool], now: float) -> None:
            if not self._last:
                self._removals.appendleft(job)
            self._writing = False
            self._write()

        self._writing = True
        self._run(job, removed)

    def _was_cleared(self, held: list[bool], now: float) -> None:
        self._writing, waiting, self._on_cleared = False, self._on_cleared, []
        if self._last:
            self._stale, self._cleared, self._changes = False, True, {}
            self._write()
        for done in waiting:
            done(self._last is not None)

    def _run(self, job: StoreJob, done: Outcome) -> None:
        """To `done`, a job that fails has missed every key."""

        def ended(answer: StoreAnswer | None, now: float) -> None:
            self.totals.failures += self._last is not None and answer is None
            self._last = answer
            if answer and job.space == self.space:
                outcomes = zip(job.keys, answer.held, strict=True)
                self._changes.update(each for each in outcomes if len(each[0]) == KEY_BYTES)
            done(answer.held if answer else [False] * len(job.keys), now)

        self._start(job, ended)


def _take(queue: dict[Key, None], most: int) -> list[Key]:
    keys = list(islice(queue, max(0, most)))
    for key in keys:
        del queue[key]
    return keys
