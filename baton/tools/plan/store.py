"""The simulated host cache and KV store. The workers' own code decides what goes in and out."""

from collections import OrderedDict
from collections.abc import Callable

from baton.sim.timeline import Call, Timeline
from baton.tools.plan.deployment import WorkerModel
from baton.tools.plan.hardware import Link
from common.kvcache.prefix import Copy, PrefixCache
from common.kvcache.store import StoreAnswer, StoreEnded, StoreJob, StoreTier

BATCH_BYTES = 128 << 20
"""The most that each rank of a worker moves in one call to the store."""
USABLE = 0.9
"""Mooncake evicts when the store is so full."""
PCIE_GB_PER_S = 25.0
"""Assumed, for each rank."""
JOB_SECONDS = 0.001
"""Assumed: a call to the store, besides its bytes."""


class PlannedStore:
    """The least recently used page leaves first. All workers share its one link."""

    def __init__(self, timeline: Timeline, gigabytes: float, gb_per_s: float) -> None:
        self.link, self._room = Link(timeline, gb_per_s), gigabytes * 1e9 * USABLE
        self._pages: OrderedDict[tuple[str, bytes], int] = OrderedDict()
        self._used = 0

    def run(self, job: StoreJob, page_bytes: int) -> tuple[StoreAnswer, int]:
        """The answer, and how many pages move for it."""
        if job.kind == "clear":
            self._pages, self._used = OrderedDict(), 0
        pages, names = self._pages, [(job.space, key) for key in job.keys]
        held = [name in pages for name in names]
        moved = {"load": held.count(True), "save": held.count(False)}.get(job.kind, 0)
        for name, there in zip(names, held, strict=True):
            if there:
                pages.move_to_end(name)
            elif job.kind == "save":
                pages[name] = page_bytes
                self._used += page_bytes
        while self._used > self._room:
            self._used -= pages.popitem(last=False)[1]
        held = [True] * len(held) if job.kind == "save" else held
        return StoreAnswer(held, int(self._room // page_bytes)), moved


class CacheTiers:
    """One engine's ways to its host's memory and to the store. `handle` is its worker's."""

    def __init__(
        self,
        timeline: Timeline,
        model: WorkerModel,
        link: Link,
        store: PlannedStore | None,
        handle: Callable[..., None],
    ) -> None:
        self._timeline, self._model, self._link, self._store = timeline, model, link, store
        self._handle, self._pcie = handle, Link(timeline, PCIE_GB_PER_S)
        flags, load = model.deployment.settings, model.load
        self._page_bytes = load.shape.cache_layout(flags.page_size).page_bytes
        self._rank_bytes = model.rank_page_bytes

    def extend(self, cache: PrefixCache) -> StoreTier | None:
        """Adds the tiers that the flags ask for."""
        if pages := self._model.host_pages:
            cache.add_host_tier(pages, self._copy)
        if not (self._store and cache.host):
            return None
        # Workers share pages only if their ranks hold the same parts of them.
        layout = f"{self._model.load.kv_share}/{self._model.ranks.pp_size}"
        return StoreTier(cache.host, layout, int(BATCH_BYTES / self._rank_bytes), self._start)

    def _copy(self, copy: Copy) -> None:
        self._at(self._pcie.carry(len(copy.pages) * self._rank_bytes), copy.done)

    def _start(self, job: StoreJob, ended: StoreEnded) -> None:
        """The store keeps one copy of a part that several ranks have, and each of them loads it."""
        assert self._store
        answer, pages = self._store.run(job, self._page_bytes)
        end = self._timeline.now
        if pages:
            copies = self._model.load.kv_share * self._model.ranks.attention_size
            nbytes = pages * self._page_bytes * (copies if job.kind == "load" else 1)
            end = max(self._link.carry(nbytes), self._store.link.carry(nbytes))
        self._at(end + JOB_SECONDS, ended, answer, end + JOB_SECONDS)

    def _at(self, when: float, call: Call, *arguments: object) -> None:
        self._timeline.at(when, self._handle, call, *arguments)
