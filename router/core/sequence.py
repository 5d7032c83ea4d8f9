"""What the router holds of a request, which is enough for any worker to continue it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from common.wire.info import WorkerInfo
from common.wire.messages import Job, Sampling


class ModelKey(NamedTuple):
    """A sequence never moves between workers that differ in this."""

    name: str
    checkpoint: str

    @classmethod
    def of(cls, info: WorkerInfo) -> "ModelKey":
        return cls(info.served_model_name, info.compatibility.checkpoint)


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of one request."""

    model: ModelKey
    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling
    output: list[int] = field(default_factory=list)

    attempts: list[int] = field(default_factory=list)
    """Every attempt so far, until the sequence ends."""
    current: int | None = None

    # These three count from the last token that a decode worker generated.
    deaths: int = 0
    """Workers that died or fell sick while they may have been computing this sequence."""
    lone_deaths: int = 0
    """Those of the deaths that no other sequence can explain."""
    failed_handoffs: int = 0

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def job(self, attempt: int, suspect: bool) -> Job:
        output = list(self.output)
        return Job(attempt, self.prompt, output, self.max_new_tokens, self.sampling, suspect)
