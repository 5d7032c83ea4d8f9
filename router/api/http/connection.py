"""Uvicorn's HTTP connection, with limits on a request's head and a short cut for streaming.

Through ASGI, each token would wake a task and cross every middleware. A stream's first and last
bytes go that way, and the tokens in between are written straight to the socket.
"""

import asyncio
from typing import Any, cast

from starlette.types import Scope

from common.wire.http import Http11
from router.cluster.outbox import Outbox

MAX_HEAD_BYTES = 64 << 10
SCOPE_KEY = "baton.connection"


class Connection(Http11):
    # Each token reads these. Uvicorn's many attributes are in a dictionary, which is slower.
    __slots__ = ("_max_unread_bytes", "_outbox", "transport")

    def __init__(
        self, *, request_timeout: float, max_unread_bytes: int, outbox: Outbox, **uvicorn: Any
    ) -> None:
        super().__init__(**uvicorn)
        self.closed: asyncio.Future[None] = self.loop.create_future()
        self._request_timeout, self._outbox = request_timeout, outbox
        self._max_unread_bytes = self._usual_unread_bytes = max_unread_bytes
        self._request_timer: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = None

    @staticmethod
    def of(scope: Scope) -> "Connection":
        return scope[SCOPE_KEY]

    def write_chunk(self, data: bytes) -> bool:
        """Add to a response that has begun without a length. False if the client is gone."""
        transport = self.transport
        if transport.is_closing():
            return False
        if transport.get_write_buffer_size() > self._max_unread_bytes:
            transport.abort()
            return False
        self._outbox.write(transport, b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def write_large_chunk(self, data: bytes) -> bool:
        """Write a chunk of bounded size that does not count against --max-unread-bytes."""
        self._max_unread_bytes += len(data)
        return self.write_chunk(data)

    def extend_request_time(self) -> None:
        """Restart the --client-timeout, for a large body that is still arriving."""
        if self._request_timer:
            self._start_timer()

    @property
    def is_behind(self) -> bool:
        return self.transport.is_closing() or self.transport.get_write_buffer_size() > 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()
        self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's headers exceed {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(Scope, self.scope)[SCOPE_KEY] = self
        self._head_bytes = 0
        self._max_unread_bytes = self._usual_unread_bytes
        self._start_timer()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._stop_timer()
        super().on_message_complete()
        # Uvicorn stops reading when a large body ends, and would not see its client leave.
        if not self.pipeline:
            self.flow.resume_reading()

    def _start_timer(self) -> None:
        self._stop_timer()
        self._request_timer = self.loop.call_later(self._request_timeout, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._request_timer:
            self._request_timer.cancel()
            self._request_timer = None
