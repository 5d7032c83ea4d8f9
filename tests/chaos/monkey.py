"""Harms a random worker every few seconds, and brings each back."""

import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from common.wire.messages import SILENCE_SECONDS
from tests.support.cluster import START_SECONDS, wait_until

PROCESS_FAULTS = ("kill", "freeze", "drain")
NETWORK_FAULTS = ("cut_off", "split")
OUTAGE_SECONDS = 0.5, 2 * SILENCE_SECONDS
"""Half of the outages end before the worker is given up, and half after."""


class Monkey:
    """At most two workers are out at a time, which may be both of one role."""

    def __init__(self, cluster, network, interval, random):
        self._cluster, self._network = cluster, network
        self._interval, self._random = interval, random
        self._pool, self._outages = ThreadPoolExecutor(), {}
        self.faults = Counter()
        self.noticed_after = []
        """Each fault's kind, with the seconds until the router noticed it."""

    def harm_until(self, ended):
        """Returns once the event `ended` is set and every worker is back."""
        random = self._random
        while not ended.wait(self._interval * random.uniform(0.5, 1.5)):
            self._forget(worker for worker, outage in self._outages.items() if outage.done())
            if len(self._outages) < 2:
                self._harm([w for w in self._cluster.workers if w not in self._outages])
        self._forget(self._outages)

    def _harm(self, healthy):
        random = self._random
        kind = random.choice(NETWORK_FAULTS if self._network else PROCESS_FAULTS)
        victims = [random.choice(healthy)]
        if kind == "split":
            partners = [worker for worker in healthy if worker.role != victims[0].role]
            if self._outages or not partners:
                return
            victims.append(random.choice(partners))
        self.faults[kind] += 1
        print(f"chaos | {kind} {' and '.join(worker.name for worker in victims)}")
        outage = self._pool.submit(self._outage, kind, victims, random.uniform(*OUTAGE_SECONDS))
        self._outages |= dict.fromkeys(victims, outage)

    def _forget(self, workers):
        for worker in list(workers):
            self._outages.pop(worker).result()

    def _outage(self, kind, victims, seconds):
        worker = victims[0]
        assert all(victim.alive for victim in victims), f"{worker.name} has ended by itself"
        match kind:
            case "kill":
                worker.process.signal(signal.SIGKILL)
                self._time_notice(kind, worker, OUTAGE_SECONDS[1])
                worker.restart()
            case "drain":
                worker.drain()
                assert worker.wait_for_exit() == 0, f"{worker.name} did not drain"
                worker.restart()
            case "freeze":
                worker.freeze()
                self._watch_for(seconds, kind, worker)
                worker.thaw()
            case "cut_off":
                self._network.connect(worker, False)
                self._watch_for(seconds, kind, worker)
                self._network.connect(worker, True)
            case "split":
                self._network.isolate(victims, True)
                time.sleep(seconds)
                self._network.isolate(victims, False)
        wait_until(lambda: self._is_ready(worker), f"{worker.name} to rejoin", START_SECONDS)

    def _watch_for(self, seconds, kind, worker):
        time.sleep(max(0, seconds - self._time_notice(kind, worker, seconds)))

    def _time_notice(self, kind, worker, patience):
        """Wait until the router gives the worker up, and return how long that took."""
        began = time.monotonic()
        while self._is_ready(worker) and time.monotonic() - began < patience:
            time.sleep(0.05)
        seconds = time.monotonic() - began
        # An outage that ended unnoticed counts too, if it was long enough to be noticed.
        if seconds < patience or seconds > SILENCE_SECONDS:
            self.noticed_after.append((kind, seconds))
        return seconds

    def _is_ready(self, worker):
        listed = self._cluster.routers[0].get("/workers")
        return any(entry["address"] == worker.address and entry["ready"] for entry in listed)
