"""Computes slow grammars' masks on threads of their own, while steps go on without them.

A step's masks are normally computed together, during its forward pass. If that takes long, its
sequences are set aside: each then joins a step only when its mask is ready, until its masks have
been quick for a while.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from common.sampling.state import LogitsState

SLOW_STEP_SECONDS = 0.025
SLOW_MASK_SECONDS = 0.002
"""Of CPU time, so that a busy machine does not make a grammar look slow."""
QUICK_MASKS_TO_RETURN = 16


class SlowMasks:
    """`wake` makes the engine loop schedule again."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._threads = {False: ThreadPoolExecutor(2), True: ThreadPoolExecutor(2)}
        """By whether the grammar is slow, so that one set aside with it does not wait for it."""

    def prepare(self, logits_state: LogitsState, last_token: int) -> None:
        def work() -> None:
            logits_state.add_output(last_token)
            compute_mask(logits_state)
            self._wake()

        self._threads[logits_state.slow].submit(work)


def compute_mask(logits_state: LogitsState) -> None:
    """Give the guide its next mask, and decide by the time that took whether it is aside."""
    assert logits_state.matcher
    began, worked = time.monotonic(), time.thread_time()
    mask = logits_state.matcher.compute_bitmask()
    # In a sandbox, CPU time may come in ticks of 10 ms.
    seconds = min(time.monotonic() - began, time.thread_time() - worked)
    logits_state.slow = seconds > SLOW_MASK_SECONDS
    if logits_state.slow:
        logits_state.aside_until = logits_state.length + QUICK_MASKS_TO_RETURN
    logits_state.mask = (
        logits_state.length,
        mask,
    )  # Last, since the engine loop may then take the sequence.
