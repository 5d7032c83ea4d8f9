"""Cuts the tensors of a request into the parts that go to the workers."""

import base64
from collections.abc import AsyncIterator

from fastapi import Request

from common.wire.updates import NOT_SAFETENSORS, PART_BYTES
from router.api.http.connection import Connection
from router.api.http.errors import ApiError


async def streamed_parts(request: Request) -> AsyncIterator[bytes]:
    """The router holds one part at a time, so a body may be as large as the model."""
    part = bytearray()
    async for data in request.stream():
        Connection.of(request.scope).extend_request_time()
        part += data
        if len(part) >= PART_BYTES:
            yield bytes(part)
            part.clear()
    if part:
        yield bytes(part)


def encoded_parts(copies: list[str]) -> AsyncIterator[bytes]:
    """SGLang's clients send one copy for each rank."""
    try:
        data = base64.b64decode(copies[0], validate=True)
    except ValueError:
        data = b""
    if data[8:9] != b"{" or len(set(copies)) > 1:
        raise ApiError(400, NOT_SAFETENSORS, "serialized_named_tensors")
    return _split(data)


async def _split(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), PART_BYTES):
        yield data[start : start + PART_BYTES]
