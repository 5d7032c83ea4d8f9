"""The KV store. It evicts, stalls, dies and restarts, and a load that misses leaves garbage."""

from collections import OrderedDict
from dataclasses import dataclass

from common.kvcache.store import StoreAnswer
from tests.simulation.model import GARBAGE, Violation

JOB_SECONDS = 5.0
"""A worker's client gives a job up after so long."""
STORE_FAULTS = "kill_store", "freeze_store", "slow_store", "damage_store", "flush_store"


@dataclass(frozen=True)
class StoreSpec:
    pages: int
    job_seconds: float
    batch_pages: int
    always: bool


class Store:
    def __init__(self, cluster):
        self._timeline, self._random = cluster.timeline, cluster.random
        self.spec, self.pages, self._instance = cluster.scenario.store, OrderedDict(), 0
        self.frozen_until = self.slow_until = self._dead_until = 0.0

    def kill(self, seconds):
        self.pages.clear()
        self._instance += 1
        self._dead_until = self._timeline.now + seconds

    def damage(self):
        """Their seals no longer match."""
        for name in self._random.sample([*self.pages], len(self.pages) // 2):
            self.pages[name] = None

    def start(self, worker, job, ended):
        """The bytes move at some moment before the job is reported."""
        now, random = self._timeline.now, self._random
        pace = self.spec.job_seconds * (100 if now < self.slow_until else 1)
        delay = max(0, self.frozen_until - now) + pace * random.random()
        slots = worker.host.slots
        uploaded = {slot: slots[slot] for slot in job.slots if job.kind == "save"}

        def run():
            answer = None
            if not uploaded.items() <= slots.items():
                raise Violation("a slot of host memory changed while it was uploaded")
            if job.kind == "load":
                slots.update(dict.fromkeys(job.slots, [GARBAGE] * worker.memory.page_cells))
            if delay < JOB_SECONDS and self._timeline.now >= self._dead_until:
                held = getattr(self, f"_{job.kind}")([(job.space, k) for k in job.keys], job, slots)
                answer = StoreAnswer(held, self.spec.pages, self._instance)
            worker.post(0.001 * random.random(), lambda: ended(answer, self._timeline.now))

        worker.post(min(delay, JOB_SECONDS), run)

    def _find(self, names, job, slots):
        for name in filter(self.pages.__contains__, names):
            self.pages.move_to_end(name)
        return [name in self.pages for name in names]

    def _load(self, names, job, slots):
        found = [self.pages.get(name) for name in names]
        for name, slot, cells in zip(names, job.slots, found, strict=True):
            if cells:
                slots[slot] = cells
            else:
                self.pages.pop(name, None)
        return [bool(cells) for cells in found]

    def _save(self, names, job, slots):
        for name, slot in zip(names, job.slots, strict=True):
            self.pages.setdefault(name, slots[slot])
        while len(self.pages) > self.spec.pages:
            self.pages.popitem(last=False)
        return [name in self.pages for name in names]

    def _remove(self, names, job, slots):
        for name in names:
            self.pages.pop(name, None)
        return [False] * len(names)

    def _clear(self, names, job, slots):
        self.pages.clear()
        return []
