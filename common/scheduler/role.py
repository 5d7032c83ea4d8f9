"""What the scheduler asks of a role. `prefill_node` and `decode_node` each have one."""

from typing import Protocol

from common.scheduler.batch import Batch, Samples
from common.scheduler.sequence import Sequence
from common.wire.info import Role
from common.wire.messages import Generate, Message, Pace, Prefill

Order = Prefill | Generate
Queue = dict[int, Sequence]
"""By attempt, oldest first."""


class Rejected(Exception):
    """The job is invalid, or can never run on this worker."""


class RoleScheduler(Protocol):
    """The decisions that differ between a prefill worker and a decode worker."""

    name: Role
    resume_at: float | None
    """If it has delayed a step: when to call `schedule` again, even if nothing else happens."""

    def add(self, sequence: Sequence, order: Order) -> None:
        """Queue a new sequence, or raise Rejected."""

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, whatever its status."""

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        """Take a hand-off message from a worker of the other role."""

    def schedule(self, batch: Batch, device_idle: bool, now: float) -> None:
        """Fill the next step, or leave it empty."""

    def sampled(self, samples: Samples) -> None:
        """Take a step's tokens."""

    def computed(self, batch: Batch, layers: int | None, now: float) -> None:
        """The step has written the KV cache of so many layers. None means that it has ended."""

    def tick(self, now: float) -> None: ...

    def set_compatibility(self, digest: str) -> None:
        """After a weight update: hand off only with workers that have this digest."""

    def unstarted(self) -> list[Sequence]:
        """The sequences that a draining worker hands back at once."""

    def fault(self, now: float) -> str | None:
        """Why the worker should get no requests at present, if that is so."""

    def load(self, computing: bool) -> float:
        """See `Pong.load`."""

    def pace(self, router: bytes) -> Pace | None:
        """See `Pong.pace`."""

    def counters(self) -> dict[str, float]:
        """For metrics. This and the two methods below may be called from any thread."""

    def unscheduled_tokens(self) -> int:
        """Prompt tokens that are to be computed here, and are in no step yet."""

    def handoff_pages(self) -> dict[str, int]:
        """How many pages hand-offs use, by the `state` label of their metric."""
