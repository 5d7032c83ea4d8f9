"""Lets a router that has fallen behind its workers catch up.

Half of a token's cost is the system call that writes it. When several steps wait to be read, each
client gets its events of all of them in one call.
"""

from asyncio import WriteTransport
from collections.abc import Iterator
from contextlib import contextmanager

MAX_HELD_BYTES = 16 << 10
"""For one client. What is held does not count against --max-unread-bytes, so it must stay small."""


class Outbox:
    def __init__(self) -> None:
        self._held: dict[WriteTransport, bytes] | None = None

    def write(self, transport: WriteTransport, data: bytes) -> None:
        if (held := self._held) is not None:
            data = held.pop(transport, b"") + data
            if len(data) < MAX_HELD_BYTES:
                held[transport] = data
                return
        transport.write(data)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold writes back until the block ends. It must not await, or others could overtake."""
        self._held = {}
        try:
            yield
        finally:
            held, self._held = self._held, None
            for transport, data in held.items():
                if not transport.is_closing():
                    transport.write(data)
