"""An ordered connection between two ranks, each of which has proved that it knows their key.

Unlike messages between workers, none of these may be lost or overtaken, and the end of the
connection is the end of the worker. So this is a plain socket, without ZeroMQ's reconnecting.
"""

import hmac
import secrets
import socket
import threading

GREETING_SECONDS = 10.0
_LENGTH_BYTES, _NONCE_BYTES = 8, 32
_JOINED_BYTES = 1 << 20
"""A frame up to this long is copied, so that it leaves in one call."""


class WrongKey(Exception):
    pass


class Link:
    """Any thread may send, and one at a time may receive. Raises OSError once it is broken."""

    def __init__(self, connection: socket.socket, key: bytes, accepted: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._incoming = connection, connection.makefile("rb")
        self._sending = threading.Lock()
        try:
            connection.settimeout(GREETING_SECONDS)
            self._authenticate(key, accepted)
            connection.settimeout(None)
        except (OSError, WrongKey):
            self._incoming.close()
            connection.close()
            raise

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

    def _authenticate(self, key: bytes, accepted: bool) -> None:
        def proof(by_acceptor: bool, nonces: bytes) -> bytes:
            return hmac.digest(key, b"baton-ranks:%d:%b" % (by_acceptor, nonces), "sha256")

        self._socket.sendall(ours := secrets.token_bytes(_NONCE_BYTES))
        theirs = self._read(_NONCE_BYTES)
        self._socket.sendall(proof(accepted, ours + theirs))
        expected = proof(not accepted, theirs + ours)
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise WrongKey
