"""Reads a request's JSON body in bounded time and memory."""

import re
from itertools import accumulate
from typing import Self, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from router.api.http.errors import ApiError, ClientLeft
from router.core.admission import Admission

MAX_NESTING = 64
MAX_CONTAINERS = 100_000
MAX_BODY_CHOICES = 1024
MAX_COPIED_BYTES = 32 << 20

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_MISSING_FIELD = re.compile(r"Object missing required field `(\w+)`")
_PATH_IN_ERROR = re.compile(r" - at (?:`key` in )?`\$\.([^`]+?)(?:\[\.\.\.\])?`$")

Shape = TypeVar("Shape")


class Place:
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

    def hold_choices(self, count: int, field: str) -> None:
        """Each choice counts as a request."""
        if count > (most := min(MAX_BODY_CHOICES, self._admission.max_requests)):
            message = f"{field} asks for {count} choices over all prompts, and the most is {most}"
            raise ApiError(400, message, field)
        if not self._admission.add_choices(further := max(0, count - 1)):
            raise _overloaded("--max-requests")
        self._further_choices = further

    def hold_copies(self, size: int) -> None:
        """What the body has once and each choice repeats counts like the body itself."""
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


def check_structure(body: bytes, what: str = "the body", param: str | None = None) -> None:
    """Refuse JSON that would take far more memory or stack than its size suggests."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    if marks.count(b'"') <= 2 * MAX_CONTAINERS:
        brackets = b"".join(marks.split(b'"')[::2])
        depths = accumulate(1 if mark in b"[{" else -1 for mark in brackets[: 2 * MAX_CONTAINERS])
        if max(depths, default=0) > MAX_NESTING:
            raise ApiError(400, f"{what} is nested more than {MAX_NESTING} levels deep", param)
        if len(brackets) <= 2 * MAX_CONTAINERS:
            return
    raise ApiError(400, f"{what} has more than {MAX_CONTAINERS} objects and arrays", param)


def decode(body: bytes, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        parts = _PATH_IN_ERROR.search(str(error)), _MISSING_FIELD.match(str(error))
        param = ".".join(part[1] for part in parts if part) or None
        problem = str(error).partition(" - at `")[0][:200]
        raise ApiError(400, f"invalid {param or 'request'}: {problem}", param) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"the body exceeds {limit} bytes (the router's --max-body-bytes)")


def _overloaded(flag: str) -> ApiError:
    return ApiError(429, f"the router is full (its {flag}): retry shortly", code="overloaded")
