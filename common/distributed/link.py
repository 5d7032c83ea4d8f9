"""An ordered connection between two ranks, each of which has proved that it knows their key.

Unlike messages between workers, none of these may be lost or overtaken, and the end of the
connection is the end of the worker. So this is a plain socket, without ZeroMQ's reconnecting.
"""

import socket
import threading

_LENGTH_BYTES = 8
_JOINED_BYTES = 1 << 20
"""A frame up to this long is copied, so that it leaves in one call."""


class RankLink:
    """Any thread may send, and one at a time may receive. Raises OSError once it is broken."""

    def __init__(self, proven: socket.socket) -> None:
        proven.settimeout(None)
        self._socket, self._incoming = proven, proven.makefile("rb")
        self._sending = threading.Lock()

    def send(self, frame: bytes) -> None:
        length = len(frame).to_bytes(_LENGTH_BYTES)
        with self._sending:
            for part in [length + frame] if len(frame) <= _JOINED_BYTES else [length, frame]:
                self._socket.sendall(part)

    def receive(self) -> bytes:
        return self._read(int.from_bytes(self._read(_LENGTH_BYTES)))

    def _read(self, count: int) -> bytes:
        if len(data := self._incoming.read(count)) < count:
            raise ConnectionError("the connection was closed")
        return data
