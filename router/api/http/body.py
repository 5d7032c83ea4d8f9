"""Reads and parses a request's JSON body in bounded time and memory."""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import msgspec
from starlette.types import Receive, Scope

from router.api.http.headers import header
from router.errors import ApiError, ClientLeft

MAX_NESTING = 64
MAX_CONTAINERS = 100_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_MISSING_FIELD = re.compile(r"Object missing required field `(\w+)`")
_PATH_IN_ERROR = re.compile(r" - at (?:`key` in )?`\$\.([^`]+?)(?:\[\.\.\.\])?`$")

Shape = TypeVar("Shape")


async def read_body(
    scope: Scope, receive: Receive, limit: int, count: Callable[[int], None] = lambda size: None
) -> bytes:
    """`count` is given the size of each part as it arrives, and may refuse it by raising."""
    if int(header(scope, b"content-length") or 0) > limit:
        raise _too_large(limit)
    parts, size = [], 0
    while (message := await receive())["type"] != "http.disconnect":
        parts.append(part := message["body"])
        if (size := size + len(part)) > limit:
            raise _too_large(limit)
        count(len(part))
        if not message["more_body"]:
            return b"".join(parts)
    raise ClientLeft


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
