"""The socket that the router listens on."""

import socket

from router.serve import listen
from router.settings import RouterSettings


def test_connections_send_without_delay():
    (listener,) = listen(RouterSettings(port=0))
    with listener, socket.create_connection(listener.getsockname()), listener.accept()[0] as ours:
        assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
