"""Whether a worker takes requests, and what it does once it holds none."""

from collections.abc import Callable
from dataclasses import dataclass, field

from common.kvcache.pages import BlockTable, PagePool
from common.scheduler.policy import RoleScheduler


@dataclass(frozen=True)
class Drain:
    """No request is taken, and those that have not ended by `deadline` are handed back."""

    deadline: float
    exits: bool = False
    successor: tuple[RoleScheduler, int] | None = None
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


@dataclass
class Pause:
    """No step is launched, so that other weights can be tried. Sequences keep their pages."""

    pages: int
    """How many free ones the trial needs. Steps go on until there are so many."""
    begun: Callable[[list[int]], None] | None
    """Called with those pages, once the last step has ended."""
    block_table: BlockTable | None = None

    def holds_steps_back(self, pool: PagePool, device_idle: bool) -> bool:
        if not self.block_table and pool.free >= self.pages:
            self.block_table = pool.take(self.pages)
        if self.block_table and device_idle and self.begun:
            begun, self.begun = self.begun, None
            begun(self.block_table.pages)
        return self.block_table is not None


class Conflict(Exception):
    """The worker cannot do that in its present state."""
