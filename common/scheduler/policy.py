"""What a role decides for the engine."""

from typing import Protocol

from common.scheduler.batch import Batch, Samples
from common.scheduler.sequence import Sequence
from common.wire.info import Role
from common.wire.messages import Generate, Message, Prefill


class Rejected(Exception):
    """The job is invalid, or can never run on this worker."""


class RoleScheduler(Protocol):
    role: Role
    resume_at: float | None
    """When to schedule again even if nothing happens, after a step that was held back."""

    def add(self, sequence: Sequence, order: Prefill | Generate, now: float) -> None:
        """Queue a new attempt, or raise Rejected."""

    def remove(self, sequence: Sequence) -> None:
        """Forget an attempt, wherever it stands, and end it in the roster."""

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        """Take a message from a worker of the other role."""

    def schedule(self, batch: Batch, device_idle: bool, now: float) -> None:
        """Fill the next step, or leave it empty."""

    def sampled(self, samples: Samples) -> None:
        """Take a step's tokens."""

    def computed(self, batch: Batch, layers: int | None, now: float) -> None:
        """The step has written the KV cache of so many layers; None when it has ended."""

    def tick(self, now: float) -> None: ...

    def unstarted(self) -> list[Sequence]:
        """The attempts that a draining worker hands back at once."""

    def fault(self, now: float) -> str | None:
        """Why the worker should not be given requests at present."""

    def load(self, computing: bool) -> float:
        """See `Pong.load`."""

    def counters(self) -> dict[str, float]:
        """Called from any thread, like the two below."""

    def unscheduled_tokens(self) -> int:
        """Prompt tokens that are to be computed here, and are in no step yet."""

    def handoff_pages(self) -> dict[str, int]:
        """By state, the used pages that a hand-off has."""
