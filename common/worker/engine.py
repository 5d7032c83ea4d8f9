"""The engine, which is a scheduler and its lifecycle, and the loop that drives it.

The loop is the one thread that makes a worker's decisions. It never waits for the device or for a
transfer, so a long forward pass delays no heartbeat. Other threads post calls to it.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from common.scheduler.scheduler import BadLogits, Scheduler
from common.step import LayersDone, Step, StepResult
from common.wire.messages import SILENCE_SECONDS, Generate, ListCache, Message, Ping, Prefill
from common.worker.lifecycle import Lifecycle
from common.worker.messenger import Messenger

TICK_SECONDS = 0.05
LOAD_TICKS = 100


@dataclass(frozen=True)
class Engine:
    """It takes events and the time, and does no I/O. So a simulation can drive it too."""

    scheduler: Scheduler
    lifecycle: Lifecycle

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        scheduler, lifecycle = self.scheduler, self.lifecycle
        match message:
            case Prefill(job) | Generate(job):
                if scheduler.requests.knows(job.attempt):  # The order was repeated, or is late.
                    return
                scheduler.add(message, peer, lifecycle.refusal(message, peer), now)
                if job.suspect and job.attempt in scheduler.requests.sequences:
                    lifecycle.pong(peer)  # The router must know before the job can do harm.
            case Ping():
                lifecycle.pinged(peer, message, now)
            case ListCache():
                lifecycle.list_cache(peer)
            case _:
                scheduler.receive(peer, message, now)

    def schedule(self, now: float) -> Step | None:
        """The next step to launch, if any."""
        return self.scheduler.schedule(now) if self.lifecycle.before_step() else None

    def settle(self, event: LayersDone | StepResult, now: float) -> None:
        try:
            self.scheduler.settle(event, now)
        except BadLogits as error:
            self.lifecycle.break_down(str(error), curable=True)

    def tick(self, now: float) -> None:
        self.scheduler.tick(now)
        self.lifecycle.tick(now)

    def longest_wait(self, now: float, most: float) -> float:
        """How long its driver may wait for an event before it calls `schedule` again."""
        resume_at = self.scheduler.role.resume_at
        return most if resume_at is None or resume_at < now else min(most, resume_at - now)


class Loop:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._posted: SimpleQueue[Callable[[float], None]] = SimpleQueue()
        self._ticked_at: float | None = None
        self.load = 0.0
        """The worker's load, smoothed over about `LOAD_TICKS` ticks."""

    @property
    def stalled(self) -> bool:
        return self._ticked_at is not None and time.monotonic() - self._ticked_at > SILENCE_SECONDS

    def post(self, call: Callable[[float], None]) -> None:
        """Have the loop call this with the time. Safe on any thread, and in a signal handler."""
        self._posted.put(call)
        self._messenger.wake()

    def run(
        self, engine: Engine, launch: Callable[[Step], None], finished: Callable[[], bool]
    ) -> None:
        """Serve until `finished` says so after a turn."""
        scheduler = engine.scheduler
        while not finished():
            timeout = engine.longest_wait(time.monotonic(), TICK_SECONDS)
            for peer, message in self._messenger.receive(timeout):
                engine.receive(peer, message, time.monotonic())
            while not self._posted.empty():  # Among these, the device settles its steps.
                self._posted.get()(time.monotonic())
            now = time.monotonic()
            while step := engine.schedule(now):
                launch(step)
            if self._ticked_at is None or now - self._ticked_at >= TICK_SECONDS:
                self._ticked_at = now
                engine.tick(now)
                load = scheduler.role.load(bool(scheduler.in_flight))
                self.load += (load - self.load) / LOAD_TICKS
                self._messenger.close_idle(now)
