"""Limits the requests and bytes that a router process holds, so that overload gets a 429."""

from dataclasses import dataclass
from typing import Self

from router.errors import ApiError, BadField

MAX_BODY_CHOICES = 1024
MAX_COPIED_BYTES = 32 << 20
RESERVE_SHARE = 4
"""Small requests pass the limits until a quarter of `max_requests` bodies are open."""


@dataclass
class Admission:
    """Counts the open requests, choices and bytes.

    A few bodies can fill either limit, and must not lock other clients out. So a request with one
    choice and a small body is then taken beyond the limits. That adds at most a quarter to each.
    """

    max_requests: int
    max_bytes: int
    requests: int = 0
    further_choices: int = 0
    """Choices beyond the first of each request. They count against `max_requests` too."""
    bytes: int = 0


class Reservation:
    """One request's share of what the router may hold, until the end of its `with` block."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._bytes = 0
        self._further_choices = 0

    def __enter__(self) -> Self:
        total = self._admission
        full = total.requests + total.further_choices >= total.max_requests
        if full and total.requests >= total.max_requests // RESERVE_SHARE:
            raise _overloaded("--max-requests")
        total.requests += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._admission.requests -= 1
        self._admission.further_choices -= self._further_choices
        self._admission.bytes -= self._bytes

    def add_choices(self, count: int, field: str) -> None:
        """Each choice counts as a request."""
        total, further = self._admission, max(0, count - 1)
        if count > (most := min(MAX_BODY_CHOICES, total.max_requests)):
            message = f"{field} asks for {count} choices over all prompts, and the most is {most}"
            raise BadField(field, message)
        if further and total.requests + total.further_choices + further > total.max_requests:
            raise _overloaded("--max-requests")
        total.further_choices += further
        self._further_choices += further

    def add_bytes(self, size: int) -> None:
        total = self._admission
        few = total.requests <= total.max_requests // RESERVE_SHARE
        small = self._bytes + size <= total.max_bytes // total.max_requests
        if total.bytes + size > total.max_bytes and not (few and small):
            raise _overloaded("--max-open-bytes")
        total.bytes += size
        self._bytes += size

    def add_copies(self, size: int) -> None:
        """Count the bytes that are copied for each choice as if they were part of the body."""
        if size > (most := min(MAX_COPIED_BYTES, self._admission.max_bytes - self._bytes)):
            message = (
                f"the grammar, biases and echoed prompts of all choices come to {size} bytes, and "
                f"the most is {most}: lower n, or send fewer prompts"
            )
            raise BadField("n", message)
        self.add_bytes(size)


def _overloaded(flag: str) -> ApiError:
    return ApiError(429, f"the router is full (its {flag}): retry shortly", code="overloaded")
