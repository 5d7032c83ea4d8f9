"""The ZeroMQ connection to one worker, read straight from the event loop's callbacks."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable

import zmq

from common.wire.address import Address
from common.wire.secret import Secret
from common.wire.sockets import dealer

_FRAMES_PER_TURN = 16
"""A backlog is read in turns, so that requests and other workers are served in between."""
_LINGER_MS = 200
"""Lets the last Cancels out, for a frozen worker to find when it wakes."""
_POLLIN = int(zmq.POLLIN)


class Link:
    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: Address,
        secret: Secret | None,
        on_frame: Callable[[bytes], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_frame, self._on_disconnect = on_frame, on_disconnect
        self._next_read: asyncio.Handle | None = None
        self._disconnected = False
        self._socket = dealer(context, address, secret)
        # The default name is made from a descriptor, which may be reused before the name is free.
        name = f"inproc://monitor-{uuid.uuid4()}"
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, name)
        self._socket.connect(f"tcp://{address}")
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._loop.add_reader(self._monitor.fileno(), self._watch)
        self._loop.call_soon(self._watch)

    def send(self, frame: bytes) -> None:
        with contextlib.suppress(zmq.Again):  # The heartbeats make up for a dropped message.
            self._socket.send(frame, zmq.NOBLOCK)
        # The descriptor signals only changes, and sending may have used up such a signal.
        self._read_soon()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_reader(self._monitor.fileno())
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(_LINGER_MS)

    def _read_soon(self) -> None:
        if self._next_read is None:
            self._next_read = self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._next_read = None
        for _ in range(_FRAMES_PER_TURN):
            if not _readable(self._socket):
                # A worker's last words are heard before its death is.
                if self._disconnected and not self._socket.closed:
                    self._on_disconnect()
                return
            self._on_frame(self._socket.recv(zmq.NOBLOCK))
        self._read_soon()

    def _watch(self) -> None:
        while _readable(self._monitor):
            self._monitor.recv_multipart()
            self._disconnected = True
            self._read_soon()


def _readable(socket: zmq.Socket[bytes]) -> bool:
    return not socket.closed and bool(int(socket.get(zmq.EVENTS)) & _POLLIN)
