"""The engine loop: the one thread that makes a worker's decisions.

It never waits for the device or for a transfer, so a long forward pass delays no heartbeat.
Other threads reach the engine by posting a call to this one.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from common.scheduler.scheduler import Engine
from common.step import Step
from common.wire.messages import SILENCE_SECONDS
from common.worker.messenger import Messenger

TICK_SECONDS = 0.05
LOAD_TICKS = 100


class Loop:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._posted: SimpleQueue[Callable[[float], None]] = SimpleQueue()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        messenger.wake_on(self._wakeup)
        self._ticked_at: float | None = None
        self.load = 0.0
        """The policy's, smoothed over about `LOAD_TICKS` ticks."""

    @property
    def stalled(self) -> bool:
        return self._ticked_at is not None and time.monotonic() - self._ticked_at > SILENCE_SECONDS

    def post(self, call: Callable[[float], None]) -> None:
        """Have the loop call this with the time. Safe on any thread, and in a signal handler."""
        self._posted.put(call)
        os.eventfd_write(self._wakeup, 1)

    def run(
        self,
        engine: Engine,
        launch: Callable[[Step], None],
        finished: Callable[[], bool] | None = None,
    ) -> None:
        """Serve until the engine has drained, or until `finished` says so after a turn."""
        while not (finished() if finished else engine.drained):
            patience = engine.patience(time.monotonic(), TICK_SECONDS)
            for peer, message in self._messenger.receive(patience):
                engine.receive(peer, message, time.monotonic())
            with suppress(BlockingIOError):
                os.eventfd_read(self._wakeup)
            while not self._posted.empty():
                self._posted.get()(time.monotonic())
            now = time.monotonic()
            while step := engine.schedule(now):
                launch(step)
            if self._ticked_at is None or now - self._ticked_at >= TICK_SECONDS:
                self._ticked_at = now
                engine.tick(now)
                self.load += (engine.policy.load(bool(engine.running)) - self.load) / LOAD_TICKS
                self._messenger.close_idle(now)
