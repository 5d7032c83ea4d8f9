"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self._posted = 0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._stopped = False

    def at(self, when: float, call: Callable[..., None], *arguments: Any) -> None:
        """Calls for the same moment are made in the order in which they were posted."""
        self._posted += 1
        heappush(self._events, (when, self._posted, call, arguments))

    def after(self, delay: float, call: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + delay, call, *arguments)

    def step(self) -> None:
        """Make the next call."""
        self.now, _, call, arguments = heappop(self._events)
        call(*arguments)

    def run(self) -> None:
        """Until something calls `stop`."""
        self._stopped = False
        while not self._stopped:
            self.step()

    def stop(self) -> None:
        self._stopped = True
