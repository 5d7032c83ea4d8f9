"""The router's view of one worker process, and of the attempts that it was given."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from common.wire.address import Address
from common.wire.info import WorkerInfo
from common.wire.messages import State
from router.core.pace import Pace
from router.core.sequence import ModelKey, Sequence


@dataclass(eq=False, slots=True)
class Attempt:
    id: int
    sequence: Sequence
    prefill: "Worker | None"
    decode: "Worker | None"
    start: int
    """The position of its first token."""
    limit: int
    """The length of output at which it ends."""
    moved_at: float
    """When it was sent, or when its first token came."""
    family: "Collection[Attempt]" = field(default=(), repr=False)
    """It and the attempts that share its prefill, if any do."""
    on_decode: bool = False
    """Whether the decode worker has sent a token."""
    transfer_failed: bool = False
    """It is over, and waits only for the prefill worker to let it go or to be found dead."""

    @property
    def over(self) -> bool:
        return self.id != self.sequence.current

    @property
    def workers(self) -> list["Worker"]:
        return [worker for worker in (self.prefill, self.decode) if worker]


class Worker:
    def __init__(self, address: str, info: WorkerInfo, now: float) -> None:
        self.address = address
        self.info = info
        self.model = ModelKey.of(info)
        self.state: State | Literal["connecting"] = "connecting"
        self.retired = False
        """Its address has left the DNS name that it was found under."""
        self.slow_until: float | None = None
        self.pace = Pace()
        self.heard_at = now

        self.attempts: dict[int, float] = {}
        """The attempts wanted from it, each with the time when it last listed that one."""
        self.unproven: dict[int, int] = {}
        """Those for which it has yet to compute a token, each with its sequence's length."""
        self.unanswered: set[int] = set()
        """Those sent since it was last heard."""
        self.trial: int | None = None
        """The last attempt of a suspect that it was given."""
        self.trial_taken = False
        """Whether it has listed that attempt, and so has neither refused it nor died before."""
        self.busy_until = 0.0
        """It gets no suspect before then, since it has refused one."""
        self.foreign_requests = 0
        """What it holds for other routers."""

    @property
    def ready(self) -> bool:
        return self.state == "ready" and not self.retired

    @property
    def on_trial(self) -> bool:
        return self.trial in self.unproven

    @property
    def message_address(self) -> str:
        """Where other workers reach it."""
        return str(Address(self.info.advertise_host, self.info.message_port))

    def matches(self, other: "Worker") -> bool:
        return self.info.compatibility == other.info.compatibility and self.model == other.model

    def fits(self, sequence: Sequence) -> bool:
        return (
            sequence.length < self.info.kv_tokens_total
            and len(sequence.prompt) + sequence.max_new_tokens <= self.info.max_model_len
        )

    def hold(self, attempt: Attempt, now: float) -> None:
        self.attempts[attempt.id] = now
        self.unproven[attempt.id] = attempt.sequence.length
        self.unanswered.add(attempt.id)

    def release(self, attempt: Attempt) -> bool:
        """Stop wanting the attempt, and tell whether it was wanted."""
        self.unproven.pop(attempt.id, None)
        self.unanswered.discard(attempt.id)
        return self.attempts.pop(attempt.id, None) is not None
