"""Tells from a worker's step counters whether it is far slower than its peers."""

from statistics import median
from typing import NamedTuple

from common.wire.messages import Pong

WINDOW_SECONDS = 5.0
SLOW_FACTOR = 5.0
SLOW_WINDOWS = 3


class Rates(NamedTuple):
    seconds_per_step: float
    seconds_per_token: float
    seconds_per_context: float


class Pace:
    def __init__(self) -> None:
        self.rates: Rates | None = None
        """Over the last window in which the worker finished a step."""
        self._first: Pong | None = None
        self._opened_at = 0.0
        self._slow_windows = 0

    def measure(self, pong: Pong, now: float) -> bool:
        """Whether this Pong closed a window and gave new rates."""
        first = self._first
        if first and now - self._opened_at < WINDOW_SECONDS:
            return False
        self._first, self._opened_at = pong, now
        if not first:
            return False
        steps, tokens = pong.steps - first.steps, pong.step_tokens - first.step_tokens
        seconds = pong.step_seconds - first.step_seconds
        if not (steps > 0 and tokens > 0 and seconds > 0):
            return False
        context = max(pong.step_context - first.step_context, tokens)
        self.rates = Rates(seconds / steps, seconds / tokens, seconds / context)
        return True

    def stays_behind(self, peers: list[Rates]) -> bool:
        """Judge the latest window, and tell whether enough in a row were slow.

        A large batch makes steps long, a small one makes tokens dear, and a long context does
        both. Only a fault also makes each attended token dear.
        """
        slow = (
            self.rates is not None
            and bool(peers)
            and all(
                mine > SLOW_FACTOR * median(theirs)
                for mine, *theirs in zip(self.rates, *peers, strict=True)
            )
        )
        self._slow_windows = self._slow_windows + 1 if slow else 0
        return self._slow_windows >= SLOW_WINDOWS
