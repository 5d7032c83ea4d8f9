"""What is simulated: the hardware and settings that all fleets share, and how one is divided."""

from dataclasses import dataclass
from typing import Literal

from baton.tools.plan.costs import StepCost
from baton.tools.plan.shape import Shape
from router.core.dispatcher import DispatchSettings

MESSAGE_SECONDS = 0.0005
"""For an order or a message between workers, with the thread that it wakes."""

Admission = Literal["clipped", "learned"]


@dataclass(frozen=True)
class Deployment:
    shape: Shape
    step: StepCost
    link_bytes_per_s: float
    """Into and out of each worker."""
    kv_tokens: int
    page_size: int
    max_model_len: int
    max_running_requests: int
    prefix_cache: bool
    admission: Admission
    clip_max_new_tokens: int
    reserved_decode_tokens: int
    policy: DispatchSettings


@dataclass(frozen=True)
class FleetLayout:
    """One GPU a worker. Without prefill workers, the others are colocated."""

    prefill: int
    decode: int
    chunk_tokens: int

    @property
    def colocated(self) -> bool:
        return not self.prefill

    def __str__(self) -> str:
        if self.colocated:
            return f"colocated, chunks of {self.chunk_tokens}"
        return f"{self.prefill} prefill : {self.decode} decode"
