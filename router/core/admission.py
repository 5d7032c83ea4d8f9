"""Bounds what one router process holds, so that overload is refused instead of stored."""

from dataclasses import dataclass


@dataclass
class Admission:
    max_requests: int
    max_bytes: int
    requests: int = 0
    bytes: int = 0

    def enter(self) -> bool:
        if self.requests >= self.max_requests:
            return False
        self.requests += 1
        return True

    def grow(self, size: int) -> bool:
        """Take `size` more bytes of an admitted request's body."""
        if self.bytes + size > self.max_bytes:
            return False
        self.bytes += size
        return True

    def leave(self, size: int) -> None:
        self.requests -= 1
        self.bytes -= size
