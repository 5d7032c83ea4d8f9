"""The path to real workers, and to stand-ins that tell of them wrongly."""

import json
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from baton.tools.doctor import peer
from baton.tools.doctor.peer import LocalSide, check_peer
from baton.up.process import reserve_port
from common.wire.address import Address
from common.wire.secret import Secret
from tests.e2e.doctor.machine import assert_problems
from tests.support.cluster import SECRET, Cluster
from tests.support.models import tiny_model


@pytest.fixture(scope="module")
def cluster():
    with Cluster(tiny_model()).start() as started:
        yield started


@pytest.fixture
def info(cluster):
    return cluster.prefills[0].get("/info")


@pytest.fixture
def closed_port():
    with reserve_port() as reservation:
        yield reservation.getsockname()[1]


@pytest.fixture
def serve():
    """Starts a server with one answer to every GET, and gives its address."""
    with ExitStack() as stack:

        def start(body, status=200):
            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    self.send_response_only(status)
                    self.end_headers()
                    self.wfile.write(json.dumps(body).encode())

            server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}"

        yield start


def visit(address, secret=SECRET, timeout=30, transport="tcp", given=False):
    """The findings, each named without the address."""
    found = check_peer(Address.parse(address), LocalSide(secret, timeout, transport, given))
    return [replace(f, check=f.check.split()[1]) for f in found]


def test_real_workers_pass_and_serve_as_before(cluster, closed_port, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("http_proxy", f"http://127.0.0.1:{closed_port}")
        patch.setenv("no_proxy", "")
        for worker in cluster.workers:
            parts = ["http", "protocol", "secret", "address", "messages", "mooncake", "transport"]
            assert [(f.check, f.status) for f in visit(worker.address)] == [
                (part, "ok") for part in parts
            ]
    assert len(cluster.client.complete([5] * 40, 3).tokens) == 3
    assert cluster.total("decode", "handoffs") == 1


@pytest.mark.parametrize(
    ("secret", "pattern"),
    [(None, "fail: it wants one"), (Secret("another secret for tests"), "fail: it has another")],
)
def test_the_wrong_secret(cluster, secret, pattern):
    assert_problems(visit(cluster.prefills[0].address, secret), {"secret": pattern})


def test_another_transport_fails_only_if_it_was_asked_for(cluster):
    address = cluster.prefills[0].address
    assert_problems(visit(address, transport="rdma"), {"transport": "warn: it uses tcp"})
    assert_problems(visit(address, transport="rdma", given=True), {"transport": "fail"})


def test_what_is_no_worker(cluster, serve, closed_port):
    assert_problems(visit(cluster.routers[0].address), {"http": "fail: /info answers 404"})
    assert_problems(visit(f"127.0.0.1:{closed_port}"), {"http": "fail: .*refused.*--host"})
    assert_problems(visit(serve(["a"])), {"http": "fail: its /info is not a worker's"})
    assert_problems(visit(serve({}, 503)), {"http": "fail: it is still starting"})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        found = visit(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
    assert_problems(found, {"http": "fail: no answer: timed out"})


def test_a_name_that_does_not_resolve(monkeypatch):
    def refuse(*name, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    assert_problems(visit("worker.invalid:8100"), {"name": "fail: cannot be resolved"})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"compatibility": {"protocol": -1}}, {"protocol": "fail: it speaks -1"}),
        ({"has_secret": False}, {"secret": "fail: it has none"}),
        ({"state": "draining"}, {"http": "warn: .*draining"}),
        ({"state": "sick"}, {"http": "fail: .*sick"}),
        ({"instance": 1}, {"messages": "fail: .*another worker's.*load balancer"}),
        ({"message_port": 70000}, {"messages": "fail: .*no such port"}),
    ],
)
def test_what_a_worker_says_of_itself(serve, info, change, expected):
    assert_problems(visit(serve(info | change)), expected)


def test_closed_ports_of_which_a_router_needs_only_one(serve, info, closed_port):
    address = serve(info | {"message_port": closed_port, "mooncake_port": closed_port})
    expected = {"messages": "fail: .*refused.*--message-port"}
    assert_problems(visit(address, transport=None), expected)
    assert_problems(visit(address), expected | {"mooncake": "fail: .*15000-17000"})


def test_a_message_port_that_stays_silent(serve, info):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        found = visit(serve(info | {"message_port": silent.getsockname()[1]}), timeout=1)
    assert_problems(found, {"messages": "fail: .*no worker answers a ping"})


def test_another_advertised_address_is_reported_and_not_contacted(serve, info):
    with socket.create_server(("127.0.0.2", info["message_port"])) as elsewhere:
        found = visit(serve(info | {"advertise_host": "127.0.0.2"}))
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()
    assert_problems(found, {"address": "warn: .*not contacted.*--peer 127.0.0.2:"})


def test_a_remote_worker_that_advertises_loopback(serve, info, monkeypatch):
    monkeypatch.setattr(peer, "is_this_machine", lambda host: host == "127.0.0.2")
    found = visit(serve(info | {"advertise_host": "127.0.0.2"}))
    assert_problems(found, {"address": "fail: .*--advertise-host 127.0.0.1"})
