"""Whether a worker takes requests, and what it does once it holds none."""

from collections.abc import Callable
from dataclasses import dataclass, field

from common.engine.policy import Policy


@dataclass(frozen=True)
class Drain:
    """No request is taken, and those that have not ended by `deadline` are handed back."""

    deadline: float
    exits: bool = False
    successor: tuple[Policy, int] | None = None
    """The role to take up afterwards, and the instance by which routers will know it as new."""


@dataclass
class Update:
    """A weight update that the worker takes part in."""

    serial: int
    idle: Callable[[], None] | None = None
    """Given when its turn comes, and called once nothing uses the weights or the pool."""
    deadline: float | None = None
    """With one, it drains. Without, it takes orders until every router has let it go: as the last
    of its version, it is where any answer that has begun must end."""
    released_by: set[bytes] = field(default_factory=set)
    assigning: bool = False

    @property
    def refuses(self) -> bool:
        return self.assigning or self.deadline is not None


class Conflict(Exception):
    """The worker cannot do that in its present state."""
