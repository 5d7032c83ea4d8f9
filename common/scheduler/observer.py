"""What the engine tells of its work: a few times for each request, and once for each step."""

from typing import Literal

from common.scheduler.sequence import Sequence
from common.wire.messages import Cause

Stage = Literal[
    # On a prefill worker
    "prefill_queue",
    "prefill",
    "wait_decode",
    # On a decode worker
    "decode_queue",
    "wait_prefill",
    "transfer",
    "local_prefill",
    "decode",
    "retracted",
]


class Observer:
    """This one looks away. No decision may depend on a watcher."""

    def enter(self, sequence: Sequence, stage: Stage) -> None:
        """It leaves the stage that it was in."""

    def gave_up(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        """It is about to end, and its router has been told why."""

    def ended(self, sequence: Sequence) -> None:
        """The worker no longer holds it."""

    def stepped(self, decodes: int) -> None:
        """A step has ended, with so many rows that each generated a token."""
