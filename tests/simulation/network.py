"""Carries encoded messages: in order when calm; lost, repeated and late in a storm."""

from baton.sim.cluster import over_the_wire

LATENCY = 0.0005
MAX_LATENCY = 20 * LATENCY


class Network:
    def __init__(self, timeline, random, trace):
        self._timeline, self._random, self._trace = timeline, random, trace
        self._cut_until = {}
        self._latency = {}
        self._storm_until = 0.0
        self._loss = self._repeat = self._late = self._delay = 0.0

    def cut(self, sender, receiver, seconds):
        """Lose all that goes this one way between two names."""
        self._cut_until[sender, receiver] = self._timeline.now + seconds

    def is_cut(self, sender, receiver):
        return self._cut_until.get((sender, receiver), 0) > self._timeline.now

    def latency(self, sender, receiver):
        """Routes differ, so that one peer's message can overtake another's without any fault."""
        chosen = max(LATENCY, MAX_LATENCY * self._random.random() ** 3)
        return self._latency.setdefault((sender, receiver), chosen)

    def storm(self, seconds):
        choice = self._random.choice
        self._storm_until = self._timeline.now + seconds
        self._loss, self._repeat = choice([0, 0.03, 0.2]), choice([0, 0.1, 0.6])
        self._late, self._delay = choice([0, 0.1, 0.5]), choice([0.02, 0.3, 0.3, 2, 6])

    def send(self, sender, receiver, deliver, origin, message):
        """Have the process `receiver` call `deliver(origin, message)`."""
        route = sender.name, receiver.name
        if self._trace:
            print(f"{self._timeline.now:9.4f} {route[0]} > {route[1]} {message}")
        if self._cut_until and self.is_cut(*route):
            return
        random = self._random.random
        latency = self._latency.get(route) or self.latency(*route)
        if self._timeline.now < self._storm_until:
            if random() < self._repeat:
                receiver.post(
                    latency + random() * self._delay, deliver, origin, over_the_wire(message)
                )
            if random() < self._loss:
                return
            if random() < self._late:
                latency += random() * self._delay
        receiver.post(latency, deliver, origin, over_the_wire(message))
