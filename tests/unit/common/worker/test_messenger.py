"""A worker's connections to prefill workers, over real sockets."""

import socket
import time

from baton.up.process import reserve_port
from common.wire.address import Address
from common.wire.messages import Claim
from common.worker.messenger import Messenger
from tests.support.cluster import SECRET, wait_until

GREETING_WITHOUT_SECRET = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL".ljust(64, b"\0")
"""A real socket might hang up before its greeting is read, which is no protocol error."""


def test_a_peer_is_reached_once_it_has_restarted_with_the_secret():
    messenger = Messenger(Address("127.0.0.1", 0), SECRET)
    with reserve_port() as reservation:
        address = Address(*reservation.getsockname())
        with socket.create_server(reservation.getsockname()) as stranger:
            stranger.settimeout(30)
            messenger.send(str(address), Claim(1, "x"))
            with stranger.accept()[0] as connection:
                connection.settimeout(30)
                connection.sendall(GREETING_WITHOUT_SECRET)
                while connection.recv(64):
                    pass
        member = Messenger(address, SECRET)

    def heard():
        messenger.send(str(address), Claim(2, "x"))
        messenger.close_idle(time.monotonic())
        return Claim(2, "x") in [message for _, message in member.receive(0)]

    wait_until(heard, "the claim")


def test_wake_ups_end_one_wait_and_no_later_one():
    messenger = Messenger(Address("127.0.0.1", 0), None)

    def seconds_waited(timeout):
        began = time.monotonic()
        assert not list(messenger.receive(timeout))
        return time.monotonic() - began

    messenger.wake()
    messenger.wake()
    assert seconds_waited(60) < 30
    assert seconds_waited(0.1) > 0.05
