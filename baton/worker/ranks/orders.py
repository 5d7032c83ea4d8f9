"""What the first rank asks of the others, and what they answer."""

import dataclasses
import sys

import msgspec
from msgspec.structs import replace

from common.distributed.group import Signal
from common.step import LayersDone, Step, StepResult
from common.wire.messages import RankPool
from kvtransfer.ranges import ByteRange

# These go in order over the link for steps. A rank answers each layer group of a step, and the
# step's end, with the number that `reach` gives.

STEP_END = sys.maxsize


class Launch(msgspec.Struct, tag=True):
    step: Step

    @classmethod
    def of(cls, step: Step) -> "Launch":
        """Without logits processing, since every rank continues from the first rank's tokens."""
        samplings = [replace(s, grammar="") if s.grammar else s for s in step.samplings]
        return cls(dataclasses.replace(step, logits_states={}, samplings=samplings))


class RunJob(msgspec.Struct, tag=True):
    """The next frame is its payload."""

    task: int
    name: str


def reach(event: LayersDone | StepResult) -> int:
    return event.layers if isinstance(event, LayersDone) else STEP_END


# Signals. Each task is answered by one `Ended`.


class ReadPages(Signal, frozen=True):
    task: int
    pools: tuple[RankPool, ...]
    blocks: list[ByteRange]


class CancelRead(Signal, frozen=True):
    task: int


class Arriving(Signal, frozen=True):
    """Bytes have arrived for these reads since the last beat."""

    tasks: list[int]


class CopyPages(Signal, frozen=True):
    task: int
    pages: list[int]
    slots: list[int]
    to_host: bool


class Ended(Signal, frozen=True):
    task: int
    problem: str | None


class Leave(Signal, frozen=True):
    """A rank got SIGTERM, which drains the whole worker."""
