"""Keeps workers in order of load, so that the lightest are found without a look at the rest."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from random import Random

from common.wire.info import Role
from router.core.fleet import Fleet, FleetSnapshot
from router.core.sequence import ModelKey
from router.core.worker import Worker

_Entry = tuple[float, float, str]
"""A load, a random number and an address. Without the second, all routers would pick alike."""


class Ranking:
    def __init__(self, fleet: Fleet, load: Callable[[Worker], float], random: Random) -> None:
        self._fleet, self._load, self._random = fleet, load, random
        self._snapshot: FleetSnapshot | None = None
        self._orders: dict[tuple[Role, ModelKey], list[_Entry]] = {}
        self._entries: dict[Worker, _Entry | None] = {}
        """For each worker of a role and model that has an order. None while it has no room."""

    def lightest(self, role: Role, model: ModelKey) -> Iterator[Worker]:
        """The serving workers that have room, from the least loaded."""
        fleet = self._fleet
        if self._snapshot is not fleet.snapshot:
            self._snapshot, self._orders, self._entries = fleet.snapshot, {}, {}
        for worker in fleet.reloaded:
            if worker in self._entries:
                self._place(worker)
        fleet.reloaded.clear()
        if (role, model) not in self._orders:
            self._orders[role, model] = []
            for worker in fleet.serving(role, model):
                self._place(worker)
        return (fleet.workers[address] for _, _, address in self._orders[role, model])

    def _place(self, worker: Worker) -> None:
        order = self._orders[worker.info.role, worker.model]
        if entry := self._entries.get(worker):
            del order[bisect_left(order, entry)]
        self._entries[worker] = None
        if worker.has_room:
            entry = self._load(worker), self._random.random(), worker.address
            self._entries[worker] = entry
            insort(order, entry)
