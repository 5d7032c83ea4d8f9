"""Bounds what one router process holds, so that overload is refused instead of stored."""

from dataclasses import dataclass

RESERVE_SHARE = 4
"""Small requests pass the limits until a quarter of `max_requests` bodies are open."""


@dataclass
class Admission:
    """A few bodies can fill either limit, with their choices or their bytes.

    They must not lock other clients out, so a request of one choice and a small body is then
    taken beyond the limits. That adds at most a quarter to each.
    """

    max_requests: int
    max_bytes: int
    requests: int = 0
    further_choices: int = 0
    """Beyond the first of each request. They count against `max_requests` too."""
    bytes: int = 0

    def enter(self) -> bool:
        full = self.requests + self.further_choices >= self.max_requests
        if full and self.requests >= self.max_requests // RESERVE_SHARE:
            return False
        self.requests += 1
        return True

    def add_choices(self, count: int) -> bool:
        """Take so many more choices of an admitted request."""
        if count and self.requests + self.further_choices + count > self.max_requests:
            return False
        self.further_choices += count
        return True

    def grow(self, held: int, size: int) -> bool:
        """Take `size` more bytes of an admitted request, which has `held` already."""
        few = self.requests <= self.max_requests // RESERVE_SHARE
        small = held + size <= self.max_bytes // self.max_requests
        if self.bytes + size > self.max_bytes and not (few and small):
            return False
        self.bytes += size
        return True

    def leave(self, size: int, further_choices: int = 0) -> None:
        self.requests -= 1
        self.further_choices -= further_choices
        self.bytes -= size
