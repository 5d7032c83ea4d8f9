"""Machines on one bridge, with addresses of both families. The tests' own namespace is `here`."""

import ctypes
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from common.wire.address import family_of
from tests.chaos.network import HUB, SUBNET, Network

NOT_ROOT = ["unshare", "--map-user=10001", "--map-group=10001"]
"""Without any capability over the network, as in a restricted pod."""


class Machine:
    def __init__(self, host):
        self.host, self.host6, self.launcher = host, f"fd77::{host.rpartition('.')[2]}", []

    def output(self, *command):
        return subprocess.check_output([*self.launcher, *command], text=True)

    @property
    def as_user(self):
        return [*self.launcher, *NOT_ROOT]

    def listening_ports(self):
        """Of all its processes. None may take UDP."""
        assert self.output("ss", "-Hlun") == ""
        rows = self.output("ss", "-Hltn").splitlines()
        return {int(row.split()[3].rpartition(":")[2]) for row in rows}

    def connect(self, host, port):
        def make():  # A socket stays in the namespace of the thread that made it.
            pid = self.launcher[1].removeprefix("--target=")
            with Path(f"/proc/{pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return socket.socket(family_of(host))

        with ThreadPoolExecutor(1) as thread:
            connection = thread.submit(make).result()
        connection.settimeout(30)
        try:
            connection.connect((host, port))
        except OSError:
            connection.close()
            raise
        return connection

    def ports_open_on(self, other, host):
        found = set()
        for port in other.listening_ports():
            try:
                self.connect(host, port).close()
            except ConnectionRefusedError:
                continue
            found.add(port)
        return found


@pytest.fixture(scope="session")
def network():
    return Network()


@pytest.fixture(scope="session")
def here(network):
    machine = Machine(f"{SUBNET}.1")
    machine.output("ip", "address", "add", f"{machine.host6}/64", "dev", HUB, "nodad")
    return machine


@pytest.fixture(scope="session")
def new_machine(network, here):
    def add():
        machine = network.add(Machine)
        machine.output("ip", "address", "add", f"{machine.host6}/64", "dev", "link", "nodad")
        return machine

    return add


@pytest.fixture(scope="session")
def stranger(new_machine):
    return new_machine()
