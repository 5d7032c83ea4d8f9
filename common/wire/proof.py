"""TCP connections whose two ends have proved to each other that they know a key.

    caller    nonce, and a signature of it
    listener  nonce, and a signature of both
    caller    another signature of both

The first signature could be replayed. It only keeps the caller from being closed first when too
many connections wait. Every signature covers a `purpose`, so it is useless at any other listener.
"""

import hmac
import logging
import secrets
import selectors
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from common.wire.address import Address

PROOF_SECONDS = 5.0
MAX_UNPROVEN = 256
"""Beyond so many connections that have proved nothing, the oldest is closed."""
_NONCE_BYTES = _SIGNATURE_BYTES = 32

log = logging.getLogger(__name__)


class WrongKey(ConnectionError):
    def __init__(self) -> None:
        super().__init__("it has another cluster secret")


@dataclass(frozen=True, repr=False)
class Proof:
    key: bytes
    purpose: str

    def connect(self, address: Address, timeout: float = PROOF_SECONDS) -> socket.socket:
        """The connection keeps `timeout`."""
        connection = socket.create_connection(address, timeout)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ours = secrets.token_bytes(_NONCE_BYTES)
            connection.sendall(ours + self.sign("hello", ours))
            nonces = ours + receive_exactly(connection, _NONCE_BYTES)
            signature = receive_exactly(connection, _SIGNATURE_BYTES)
            if not hmac.compare_digest(signature, self.sign("listener", nonces)):
                raise WrongKey
            connection.sendall(self.sign("caller", nonces))
        except OSError:
            connection.close()
            raise
        return connection

    def sign(self, step: str, nonces: bytes) -> bytes:
        return hmac.digest(self.key, f"baton:{step}:{self.purpose}:".encode() + nonces, "sha256")


@dataclass
class _Caller:
    host: str
    deadline: float
    received: bytes = b""
    owed: bytes | None = None
    """The last signature that it must send. Set once its first was right."""


class ProvenListener:
    """Waits for all callers' proofs at once, so that a silent one holds up nobody."""

    def __init__(self, listener: socket.socket, proof: Proof) -> None:
        self._listener, self._proof = listener, proof
        self._callers: dict[socket.socket, _Caller] = {}
        self._turned_away = 0
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)

    def accept(self, timeout: float) -> socket.socket | None:
        """The next proven connection, with a timeout of `PROOF_SECONDS`, or None."""
        deadline = time.monotonic() + timeout
        while (now := time.monotonic()) < deadline:
            for late in [c for c, caller in self._callers.items() if caller.deadline < now]:
                self._forget(late).close()
            for key, _ in self._selector.select(min(deadline - now, 1.0)):
                if key.fileobj is self._listener:
                    self._admit()
                elif key.data in self._callers and self._hear(key.data):
                    connection = self._forget(key.data)
                    connection.settimeout(PROOF_SECONDS)
                    return connection
        return None

    def close(self) -> None:
        for connection in list(self._callers):
            self._forget(connection).close()
        self._selector.close()
        self._listener.close()

    def _admit(self) -> None:
        try:
            connection, peer = self._listener.accept()
        except OSError:  # The caller has left, or the process has no descriptor to spare.
            time.sleep(0.01)
            return
        if len(self._callers) >= MAX_UNPROVEN:
            oldest = min(self._callers, key=lambda each: self._callers[each].owed is not None)
            self._forget(oldest).close()
        connection.setblocking(False)
        self._callers[connection] = _Caller(peer[0], time.monotonic() + PROOF_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _hear(self, connection: socket.socket) -> bool:
        """Takes what has arrived of its proof, and returns whether that is complete."""
        caller = self._callers[connection]
        length = _SIGNATURE_BYTES + (0 if caller.owed else _NONCE_BYTES)
        with suppress(OSError):
            caller.received += (part := connection.recv(length - len(caller.received)))
            if part and len(caller.received) < length:
                return False
            if part and caller.owed and hmac.compare_digest(caller.received, caller.owed):
                return True
            if part and not caller.owed and self._answer(connection, caller):
                return False
        self._forget(connection).close()
        return False

    def _answer(self, connection: socket.socket, caller: _Caller) -> bool:
        theirs, signature = caller.received[:_NONCE_BYTES], caller.received[_NONCE_BYTES:]
        ours = secrets.token_bytes(_NONCE_BYTES)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not hmac.compare_digest(signature, self._proof.sign("hello", theirs)):
            self._turned_away += 1
            if self._turned_away.bit_count() == 1:  # So that nobody can fill the disk.
                log.warning("turned away %s, which does not have this cluster secret", caller.host)
            # Random bytes tell it that the keys differ, and reveal nothing of ours.
            connection.sendall(ours + secrets.token_bytes(_SIGNATURE_BYTES))
            return False
        caller.received, caller.owed = b"", self._proof.sign("caller", theirs + ours)
        connection.sendall(ours + self._proof.sign("listener", theirs + ours))
        return True

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._callers[connection]
        self._selector.unregister(connection)
        return connection


def receive_exactly(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (part := connection.recv(min(count - len(data), 1 << 20))):
            raise ConnectionError("the connection was closed")
        data += part
    return bytes(data)
