"""Clients that only count tokens, so that each keeps up with more than a router process sends."""

import asyncio
from functools import partial

import uvloop

from baton.tools.bench.client import completion_request
from baton.tools.bench.simulated import MARK, MAX_TOKENS, MODEL_NAME, Board, numbered_prompt
from common.wire.address import Address

TOKEN = MARK.encode()
EVENT = b"data:"


class _Counter(asyncio.Protocol):
    """Reads the response raw: parsing HTTP would cost more than the router spends writing it."""

    def __init__(self, stream: int, board: Board) -> None:
        self.ended: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._stream, self._other = stream, b""
        self._tokens, self._merged = board.tokens_received, board.tokens_merged

    def data_received(self, data: bytes) -> None:
        if tokens := data.count(TOKEN):
            self._tokens[self._stream] += tokens
            # Not a count of events, which could not be read at the same instant as the tokens.
            self._merged[self._stream] += max(0, tokens - data.count(EVENT))
        else:
            self._other += data

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(self._other)


def count_streams(router: Address, streams: range, board: Board) -> None:
    """Keep endless streams open and count their tokens on the board. Exits if one ends."""
    raise SystemExit(f"a stream ended early with {uvloop.run(_count(router, streams, board))!r}")


async def _count(router: Address, streams: range, board: Board) -> bytes:
    endings = []
    for stream in streams:
        transport, counter = await asyncio.get_running_loop().create_connection(
            partial(_Counter, stream, board), router.host, router.port
        )
        body = completion_request(MODEL_NAME, numbered_prompt(stream), MAX_TOKENS // 2)
        transport.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: {router}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            + body
        )
        endings.append(counter.ended)
    return (await next(asyncio.as_completed(endings)))[-500:]
