"""Simulated time, and the processes that live in it."""

from heapq import heappop, heappush


class Violation(AssertionError):
    """The system has broken one of its promises."""


class Timeline:
    def __init__(self):
        self.now = 0.0
        self.events = 0
        self._heap = []

    def after(self, delay, call, *arguments):
        self.events += 1
        heappush(self._heap, (self.now + delay, self.events, call, arguments))

    def run(self, seconds):
        heap, end = self._heap, self.now + seconds
        while heap and heap[0][0] <= end:
            self.now, _, call, arguments = heappop(heap)
            call(*arguments)
        self.now = end

    def run_until(self, done, seconds, every=0.1):
        """Whether `done()` came true in time."""
        end = self.now + seconds
        while not done() and self.now < end:
            self.run(every)
        return bool(done())


class Process:
    """Takes no events once dead, and keeps them for later while frozen."""

    def __init__(self, timeline, name):
        self.timeline, self.name = timeline, name
        self.alive, self.frozen = True, False
        self._backlog = []

    def post(self, delay, call, *arguments):
        self.timeline.after(delay, self._handle, call, arguments)

    def freeze(self, seconds):
        if not self.frozen:
            self.frozen = True
            self.timeline.after(seconds, self._thaw)

    def react(self):
        """Runs after each event, or after a backlog of them."""

    def _handle(self, call, arguments):
        if self.frozen:
            self._backlog.append((call, arguments))
        elif self.alive:
            call(*arguments)
            if self.alive:
                self.react()

    def _thaw(self):
        backlog, self._backlog, self.frozen = self._backlog, [], False
        for call, arguments in backlog:
            if self.alive:
                call(*arguments)
        if self.alive:
            self.react()
