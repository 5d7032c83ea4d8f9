"""Computes slow grammars' masks on threads of their own, while steps go on without them.

A step's masks are normally computed together, during its forward pass. If that takes long, its
sequences are set aside: each then joins a step only when its mask is ready, until its masks have
been quick for a while.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from common.sampling.state import Guide

SLOW_STEP_SECONDS = 0.025
SLOW_MASK_SECONDS = 0.002
"""Of CPU time, so that a busy machine does not make a grammar look slow."""
QUICK_MASKS_TO_RETURN = 16


class Aside:
    """`wake` makes the engine loop schedule again."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._threads = {False: ThreadPoolExecutor(2), True: ThreadPoolExecutor(2)}
        """By whether the grammar is slow, so that one set aside with it does not wait for it."""

    def prepare(self, guide: Guide, last_token: int) -> None:
        def work() -> None:
            guide.add_output(last_token)
            compute_mask(guide)
            self._wake()

        self._threads[guide.slow].submit(work)


def compute_mask(guide: Guide) -> None:
    """Give the guide its next mask, and decide by the time that took whether it is aside."""
    assert guide.matcher
    began, worked = time.monotonic(), time.thread_time()
    mask = guide.matcher.compute_bitmask()
    # In a sandbox, CPU time may come in ticks of 10 ms.
    seconds = min(time.monotonic() - began, time.thread_time() - worked)
    guide.slow = seconds > SLOW_MASK_SECONDS
    if guide.slow:
        guide.aside_until = guide.length + QUICK_MASKS_TO_RETURN
    guide.mask = guide.length, mask  # Last, since the engine loop may then take the sequence.
