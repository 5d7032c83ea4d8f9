"""Which role is the bottleneck, and when a worker should change to it.

Routers do not talk to each other. They see the same loads, and so pick the same worker.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from common.wire.info import Role
from router.core.worker import Worker

SATURATED = 0.85
SPARING = 0.7
"""A role gives up a worker only if its mean load then stays below this. Otherwise it would soon
need the worker back."""
PATIENCE = 10
"""For so many periods after a worker has changed its role, none changes the other way."""


class Switch(NamedTuple):
    worker: Worker
    role: Role


def bottleneck(loads: Mapping[Role, list[float]]) -> Role | None:
    """The role with the higher mean load, if that is at least `SATURATED`."""
    means = {role: fmean(each) for role, each in loads.items() if each}
    busiest = max(means, key=means.__getitem__, default=None)
    return busiest if busiest and means[busiest] >= SATURATED else None


class Balancer:
    """Proposes a switch once it has been needed for `period` seconds in an unchanged fleet."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._roles: dict[str, Role] = {}
        self._gained_at: dict[Role, float] = {}
        self._case: tuple[Role | None, frozenset[int]] | None = None
        self._since = 0.0

    def review(self, ready: list[Worker], now: float) -> Switch | None:
        for worker in ready:
            role = worker.info.role
            if self._roles.get(worker.address, role) != role:
                self._gained_at[role] = now
            self._roles[worker.address] = role
        switch = self._wanted(ready, now)
        case = switch.role if switch else None, frozenset(w.info.instance for w in ready)
        if case != self._case:
            self._case, self._since = case, now
        if now - self._since < self._period:
            return None
        self._since = now
        return switch

    def _wanted(self, ready: list[Worker], now: float) -> Switch | None:
        loads: dict[Role, list[float]] = {}
        for worker in ready:
            loads.setdefault(worker.info.role, []).append(worker.load)
        needy = bottleneck(loads)
        donors = [worker for worker in ready if worker.info.role != needy]
        rolling = any(not worker.matches(ready[0]) for worker in ready)
        if not needy or len(donors) < 2 or rolling:
            return None
        gained_at = self._gained_at.get(donors[0].info.role)
        if gained_at is not None and now - gained_at < PATIENCE * self._period:
            return None
        if sum(worker.load for worker in donors) > SPARING * (len(donors) - 1):
            return None
        # Prefer a worker that would return to the role that it started in.
        return Switch(max(donors, key=lambda w: (bool(w.info.started_as), w.address)), needy)
