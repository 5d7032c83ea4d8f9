"""Mooncake alone: the moment in which its ports are open, and `baton bench transfer`."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy
import pytest

from common.wire import ports
from common.wire.address import Address
from common.wire.secret import SECRET_VARIABLE
from kvtransfer.gate import Access
from kvtransfer.mooncake import Mooncake
from tests.support.cluster import SECRET, environment

BENCH = [sys.executable, "-m", "baton", "bench", "transfer", "--device=cpu", "--transport=tcp"]
BENCH += ["--tokens=1000", "--layers=4"]
POOL = numpy.zeros(4096, numpy.uint8)
"""Engines last as long as the process, so their pool must too."""


def engine(access):
    return Mooncake("tcp", access, POOL.ctypes.data, POOL.nbytes)


def assert_ended(connection):
    with suppress(ConnectionError):
        connection.sendall(b"\0")
        assert connection.recv(1) == b""


def test_connections_that_slip_in_before_the_ports_are_closed_end(here, stranger, monkeypatch):
    """Mooncake accepts the first at its handshake port, and the others wait behind that."""
    slipped, close = [], ports.close_to_other_machines

    def connect_and_close(addresses):
        for address in addresses:
            hosts = [here.host] * 3 + [here.host6] * (":" in address.host)
            slipped.extend(stack.enter_context(stranger.connect(h, address.port)) for h in hosts)
        close(addresses)

    monkeypatch.setattr(ports, "close_to_other_machines", connect_and_close)
    with ExitStack() as stack:
        mooncake = engine(Access())
        mooncake._transport = "ipc"  # Which needs a GPU, but makes an engine for each peer.
        another = mooncake.for_one_peer()

        assert len(slipped) == 14
        for connection in slipped:
            assert_ended(connection)
    assert stranger.ports_open_on(here, here.host) == set()
    assert another.answers(mooncake.segment)


def test_a_half_open_connection_cannot_be_completed_later(here, stranger):
    def accept_and_read(listener):
        listener.settimeout(30)
        with listener.accept()[0] as accepted:
            return accepted.recv(1)

    with socket.create_server(("", 0)) as listener, ThreadPoolExecutor(1) as pool:
        # The kernel then keeps a connection half open until its first byte comes.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 60)
        address = Address(*listener.getsockname())
        with stranger.connect(here.host, address.port) as connection:
            assert here.host in here.output("ss", "-Htn", "state", "syn-recv")
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 0)
            library = pool.submit(accept_and_read, listener)

            ports.close_to_other_machines([address])

            assert_ended(connection)
            assert library.result() == b""


@pytest.mark.parametrize("family", ["host", "host6"])
def test_the_benchmark_between_machines(new_machine, stranger, family, tmp_path):
    source, receiver = new_machine(), new_machine()
    address = Address(getattr(source, family), 8300)
    serve = [*source.as_user, *BENCH, f"--serve={address}"]
    env = environment(**{SECRET_VARIABLE: SECRET.text})

    def pull(secret):
        flags = [f"--peer={address}", "--runs=1", f"--json={tmp_path / 'report'}"]
        command, variables = [*receiver.as_user, *BENCH, *flags], env | {SECRET_VARIABLE: secret}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    with subprocess.Popen(serve, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("--peer" in line for line in server.stderr)
            with stranger.connect(*address):
                done = pull(SECRET.text)
            assert done.returncode == 0, done.stderr
            assert json.loads((tmp_path / "report").read_text())["bytes"] == 16 << 20

            assert len(stranger.ports_open_on(source, address.host)) == 2, "--serve and its gate"
            assert "another cluster secret" in pull("the secret of another cluster").stderr
        finally:
            server.kill()


def test_the_benchmark_serves_other_machines_only_with_a_secret(here):
    done = subprocess.run([*BENCH, f"--serve={here.host}:8300"], capture_output=True, text=True)

    assert done.returncode == 1 and SECRET_VARIABLE in done.stderr
