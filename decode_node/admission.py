"""When a decode worker takes a request on.

Clients ask for far more tokens than they use, so admission counts on a clipped estimate of the
output. The clip never shortens an output: a request that outgrows the pool is retracted.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from common.cache.pages import PagePool
from common.engine.sequence import Sequence


@dataclass(frozen=True)
class Estimates:
    clip: int
    """The most output that is expected of a request."""
    reserve: int
    """The most room to grow that is kept for each."""

    def output(self, sequence: Sequence) -> int:
        return min(sequence.limit, self.clip)

    def headroom(self, sequence: Sequence) -> int:
        return min(self.output(sequence), self.reserve, sequence.limit - sequence.generated)


def shared_pages(pool: PagePool, sequence: Sequence) -> int:
    """Those that forks share. Each computes the prompt's last token again, to draw after it."""
    return (len(sequence.tokens) - 1) // pool.page_size


def largest_family(pool: PagePool, estimates: Estimates, sequence: Sequence) -> int:
    """How many choices of this prompt an empty pool admits together."""
    shared = shared_pages(pool, sequence)
    each = pool.pages_for(len(sequence.tokens) + estimates.headroom(sequence)) - shared
    return (pool.total - shared) // each


class Budget:
    """What the pool can still promise, in pages, during one round of admission."""

    def __init__(
        self, pool: PagePool, estimates: Estimates, admitted: Iterable[Sequence], in_transfer: int
    ) -> None:
        self._pool, self._estimates = pool, estimates
        self._spare = pool.free - sum(map(self._pages_to_come, admitted))
        self._reachable = pool.total - in_transfer
        """What one request could have if all running ones were retracted."""

    def admit(self, sequence: Sequence, by_transfer: bool) -> bool:
        """Set aside what the sequence and its forks need, if it is there."""
        pool, needed = self._pool, self._pages_to_come(sequence)
        needed += (len(sequence.family) - 1) * (needed - shared_pages(pool, sequence))
        expected = pool.pages_for(sequence.prompt_length + self._estimates.output(sequence))
        if needed > self._spare or expected > self._reachable:
            return False
        self._spare -= needed
        if by_transfer:
            self._reachable -= pool.pages_for(len(sequence.tokens))
        return True

    def _pages_to_come(self, sequence: Sequence) -> int:
        wanted = self._pool.pages_for(len(sequence.tokens) + self._estimates.headroom(sequence))
        return max(0, wanted - (len(sequence.hold.pages) if sequence.hold else 0))
