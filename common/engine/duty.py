"""Whether a worker takes requests, and what it does once it holds none."""

from dataclasses import dataclass

from common.engine.policy import Policy


@dataclass(frozen=True)
class Drain:
    """No request is taken, and those that have not ended by `deadline` are handed back."""

    deadline: float
    exits: bool = False
    successor: tuple[Policy, int] | None = None
    """The role to take up afterwards, and the instance by which routers will know it as new."""


class Conflict(Exception):
    """The worker cannot do that in its present state."""
