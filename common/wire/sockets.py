"""ZeroMQ sockets. A worker listens on one; routers and decode workers connect to it."""

from dataclasses import dataclass
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from common.wire.address import Address
from common.wire.local import endpoint
from common.wire.secret import Secret

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

MAX_MESSAGE_BYTES = 64 << 20
MAX_QUEUED_MESSAGES = 20_000
"""Beyond this, messages to a peer that does not read are dropped, which the protocol survives."""
_POLLIN = int(zmq.POLLIN)
"""A plain number, since operators on pyzmq's flags run in Python."""


@dataclass(frozen=True)
class _OnlyKey:
    public_key: bytes

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self.public_key


def listen(
    context: Context, address: Address, secret: Secret | None, folder: Path | None = None
) -> tuple[Socket, int]:
    """A ROUTER socket and its port. Port 0 takes a free one."""
    socket = _socket(context, zmq.ROUTER, address)
    if secret:
        authenticator = ThreadAuthenticator(context)
        authenticator.start()
        authenticator.configure_curve_callback("*", _OnlyKey(secret.curve_keys("client")[0]))
        socket.curve_publickey, socket.curve_secretkey = secret.curve_keys("server")
        socket.curve_server = True
    socket.handshake_ivl = 5_000  # Ends a stranger's silent connection.
    socket.backlog = 4096
    socket.bind(endpoint(address, folder))
    bound = socket.getsockopt_string(zmq.LAST_ENDPOINT)
    return socket, address.port or int(bound.rpartition(":")[2])


def dealer(context: Context, address: Address, secret: Secret | None) -> Socket:
    """A DEALER socket for `address`, not yet connected, so that a monitor can be attached first.

    Send with `zmq.NOBLOCK`, and drop the message on `zmq.Again`.
    """
    socket = _socket(context, zmq.DEALER, address)
    if secret:
        socket.curve_publickey, socket.curve_secretkey = secret.curve_keys("client")
        socket.curve_serverkey = secret.curve_keys("server")[0]
    return socket


def has_message(socket: Socket) -> bool:
    """This takes a third of the time of a `recv` that raises `zmq.Again`."""
    return bool(int(socket.get(zmq.EVENTS)) & _POLLIN)


def _socket(context: Context, kind: int, address: Address) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = ":" in address.host
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.sndhwm = socket.rcvhwm = MAX_QUEUED_MESSAGES
    # Without these, a connection whose other host vanished would look open for many minutes.
    socket.heartbeat_ivl, socket.heartbeat_timeout = 2_000, 10_000
    return socket
