"""Moves a connection's bytes to another: requests one way, and KV pages the other."""

import fcntl
import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

PIPE_BYTES = 1 << 20
"""The most that Linux gives an ordinary user. A user's pipes may hold 64 times that together."""
IDLE_SECONDS = 1
KEEPALIVE_SECONDS = 300


def relay(reader: socket.socket, source: socket.socket) -> None:
    """Returns when either side has ended."""
    for connection in reader, source:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Otherwise a host that has vanished would keep these threads for ever.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    requests = threading.Thread(target=_one_way, args=[_copy, reader, source], daemon=True)
    requests.start()
    # A batch thread preempts no other when bytes arrive, so it moves more of them in each call.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _one_way(_splice, source, reader)
    requests.join()


def _one_way(
    move: Callable[[socket.socket, socket.socket], None], source: socket.socket, sink: socket.socket
) -> None:
    with suppress(OSError):
        move(source, sink)
    for connection in source, sink:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    while data := source.recv(1 << 16):
        sink.sendall(data)


def _splice(source: socket.socket, sink: socket.socket) -> None:
    """Through a pipe, so that no byte is copied. The pipe is closed while nothing comes."""
    source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", IDLE_SECONDS, 0))
    readable = select.poll()
    readable.register(source, select.POLLIN)
    while readable.poll():
        outlet, inlet = os.pipe()
        try:
            with suppress(PermissionError):  # A smaller pipe is only slower.
                fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            while held := os.splice(source.fileno(), inlet, 1 << 30):
                while held:
                    held -= os.splice(outlet, sink.fileno(), held)
            return
        except BlockingIOError:  # Nothing came in time. Only reading has a timeout.
            continue
        finally:
            os.close(outlet)
            os.close(inlet)
