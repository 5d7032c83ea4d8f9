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

    def run_for(self, seconds: float) -> None:
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.step()
        self.now = end

    def run_until(self, done: Callable[[], object], seconds: float, every: float = 0.1) -> bool:
        """Returns whether `done()` came true in time."""
        end = self.now + seconds
        while not done() and self.now < end:
            self.run_for(every)
        return bool(done())


class Process:
    """It takes no events once it is dead, and keeps them for later while it is frozen."""

    def __init__(self, timeline: Timeline, name: str) -> None:
        self.timeline, self.name = timeline, name
        self.alive, self.frozen = True, False
        self._backlog: list[tuple[Call, tuple[Any, ...]]] = []

    def post(self, delay: float, call: Call, *arguments: Any) -> None:
        self.timeline.at(self.timeline.now + delay, self.handle, call, *arguments)

    def handle(self, call: Call, *arguments: Any) -> None:
        """Take an event now."""
        if self.frozen:
            self._backlog.append((call, arguments))
        elif self.alive:
            call(*arguments)
            if self.alive:
                self.react()

    def react(self) -> None:
        """Runs after each event, or after a backlog of them."""

    def freeze(self, seconds: float) -> None:
        if not self.frozen:
            self.frozen = True
            self.timeline.after(seconds, self._thaw)

    def _thaw(self) -> None:
        backlog, self._backlog, self.frozen = self._backlog, [], False
        for call, arguments in backlog:
            if self.alive:
                call(*arguments)
        if self.alive:
            self.react()
