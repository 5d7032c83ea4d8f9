"""Limits the requests and bytes that a router process holds, so that overload gets a 429."""

from dataclasses import dataclass
from typing import Self

from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from router.api.http.errors import ApiError, ClientLeft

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

    def enter(self) -> bool:
        full = self.requests + self.further_choices >= self.max_requests
        if full and self.requests >= self.max_requests // RESERVE_SHARE:
            return False
        self.requests += 1
        return True

    def add_choices(self, count: int) -> bool:
        """Admit this many further choices of an admitted request."""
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


class Reservation:
    """One request's share of what the router may hold, for as long as the request is open."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._size = 0
        self._further_choices = 0

    def __enter__(self) -> Self:
        if not self._admission.enter():
            raise _overloaded("--max-requests")
        return self

    def __exit__(self, *exception: object) -> None:
        self._admission.leave(self._size, self._further_choices)

    def add_choices(self, count: int, field: str) -> None:
        """Each choice counts as a request."""
        if count > (most := min(MAX_BODY_CHOICES, self._admission.max_requests)):
            message = f"{field} asks for {count} choices over all prompts, and the most is {most}"
            raise ApiError(400, message, field)
        if not self._admission.add_choices(further := max(0, count - 1)):
            raise _overloaded("--max-requests")
        self._further_choices = further

    def add_copies(self, size: int) -> None:
        """Count the bytes that are copied for each choice as if they were part of the body."""
        if size > (most := min(MAX_COPIED_BYTES, self._admission.max_bytes - self._size)):
            message = (
                f"the grammar, biases and echoed prompts of all choices come to {size} bytes, and "
                f"the most is {most}: lower n, or send fewer prompts"
            )
            raise ApiError(400, message, "n")
        self._grow(size)

    async def read_body(self, scope: Scope, receive: Receive, limit: int) -> bytes:
        headers = Headers(scope=scope)
        if "upgrade" in headers.get("connection", "").lower() and "upgrade" in headers:
            # The parser takes such a request's body for the first bytes of the other protocol.
            raise ApiError(400, "the Upgrade header is not supported: set the client to HTTP/1.1")
        if int(headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        parts = []
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            part = message["body"]
            if self._size + len(part) > limit:
                raise _too_large(limit)
            self._grow(len(part))
            parts.append(part)
            if not message["more_body"]:
                return b"".join(parts)

    def _grow(self, size: int) -> None:
        if not self._admission.grow(self._size, size):
            raise _overloaded("--max-open-bytes")
        self._size += size


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"the body exceeds {limit} bytes (the router's --max-body-bytes)")


def _overloaded(flag: str) -> ApiError:
    return ApiError(429, f"the router is full (its {flag}): retry shortly", code="overloaded")
