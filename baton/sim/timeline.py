"""Simulated time, and the processes that live in it."""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

Call = Callable[..., object]


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self.posted = 0
        self._events: list[tuple[float, int, Call, tuple[Any, ...]]] = []
        self._stopped = False

    def at(self, when: float, call: Call, *arguments: Any) -> None:
        """Calls for the same moment are made in the order in which they were posted."""
        self.posted += 1
        heappush(self._events, (when, self.posted, call, arguments))

    def after(self, delay: float, call: Call, *arguments: Any) -> None:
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


class SimProcess:
    def __init__(self, timeline: Timeline, name: str) -> None:
        self.timeline, self.name = timeline, name

    def post(self, delay: float, call: Call, *arguments: Any) -> None:
        self.timeline.after(delay, self.handle, call, *arguments)

    def handle(self, call: Call, *arguments: Any) -> None:
        """Take an event now."""
        call(*arguments)
        self.react()

    def react(self) -> None:
        """Runs after each event."""
