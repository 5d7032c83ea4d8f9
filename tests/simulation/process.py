"""Processes that can die or freeze, and waiting for what they do."""

from baton.sim.timeline import Timeline


class Clock(Timeline):
    def run_for(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.step()
        self.now = end

    def run_until(self, done, seconds, every=0.1):
        """Returns whether `done()` came true in time."""
        end = self.now + seconds
        while not done() and self.now < end:
            self.run_for(every)
        return bool(done())


class Fallible:
    """A simulated process that takes no events once dead, and keeps them for later while frozen."""

    alive, frozen = True, False

    def freeze(self, seconds):
        if not self.frozen:
            self.frozen, self._backlog = True, []
            self.timeline.after(seconds, self._thaw)

    def handle(self, call, *arguments):
        if self.frozen:
            self._backlog.append((call, arguments))
        else:
            self._take([(call, arguments)])

    def _thaw(self):
        self.frozen = False
        self._take(self._backlog)

    def _take(self, events):
        for call, arguments in events:
            if self.alive:
                call(*arguments)
        if self.alive:
            self.react()
