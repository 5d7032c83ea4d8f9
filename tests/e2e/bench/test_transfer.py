"""The transfer benchmark, through Mooncake between real processes."""

import json
import socket
import subprocess
import sys
import threading

import pytest

from baton.tools.bench import BenchError
from baton.tools.bench.pages import bench_proof
from baton.tools.bench.settings import TransferSettings
from baton.up.process import reserve_port
from common.wire.proof import ProvenListener
from tests.support import ROOT

SMALL = ["--tokens=200", "--layers=5", "--kv-heads=2", "--device=cpu", "--transport=tcp"]
SMALL_BYTES = 4 * 64 * 5 * 2 * 2 * 128 * 2


def test_on_one_host(bench):
    done, report = bench("transfer", *SMALL, "--bands", "1,3", "--scattered", "--runs", 2)
    assert done.returncode == 0, done.stderr
    assert (report["transport"], report["bytes"]) == ("tcp", SMALL_BYTES)
    whole, banded = report["results"]
    assert (whole["bands"], banded["bands"]) == (1, 3)
    assert whole["last_band_ms"] == pytest.approx(whole["ms"])
    assert banded["last_band_ms"] < banded["ms"]
    assert whole["of_socket"] == pytest.approx(whole["gb_per_s"] / report["socket"]["gb_per_s"])


@pytest.fixture(scope="module")
def address():
    with reserve_port() as reservation:
        yield reservation.getsockname()


@pytest.fixture(scope="module")
def source(address):
    flags = [*SMALL, f"--serve=127.0.0.1:{address[1]}"]
    with subprocess.Popen(
        [sys.executable, "-m", "baton", "bench", "transfer", *flags],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert any("--peer" in line for line in process.stderr)
            yield address
        finally:
            process.kill()


def test_between_two_commands(bench, source):
    done, report = bench("transfer", *SMALL, "--peer", f"127.0.0.1:{source[1]}", "--runs", 1)
    assert done.returncode == 0, done.stderr
    assert report["bytes"] == SMALL_BYTES


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, "wrong bytes"), ({"shape": "9 pages"}, "give both the same flags")],
)
def test_a_peer_with_other_pages_is_noticed(bench, source, change, message):
    proof = bench_proof(None)
    with proof.connect(source) as connection, connection.makefile() as stream:
        greeting = json.loads(stream.readline()) | change

    def greet():
        with ProvenListener(listener, proof).accept(60) as connection:
            connection.sendall(json.dumps(greeting).encode() + b"\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        done, report = bench("transfer", *SMALL, "--peer", f"127.0.0.1:{listener.getsockname()[1]}")
    assert (done.returncode, report) == (1, None)
    assert message in done.stderr


def test_the_tail_is_the_growth_of_the_decode_workers_counters(bench, server):
    def stats():
        count = len(server.requests)
        seconds = 7 + 0.001 * count**2  # The nth hand-off takes 2n - 1 ms.
        return {"handoffs": 5 + count, "handoff_tail_seconds": seconds, "kv_bytes_received": 0}

    server.stats = stats
    flags = ["transfer", "--url", server.url, "--decode", server.url, "--runs", 3]
    done, report = bench(*flags)
    assert done.returncode == 0, done.stderr
    assert [run["tail_ms"] for run in report["runs"]] == pytest.approx([3, 5, 7])
    assert {len(request["prompt"]) for request in server.requests} == {8192}

    server.stats = lambda: stats() | {"handoffs": 0}
    done, _ = bench(*flags)
    assert done.returncode == 1 and "counted 0 hand-offs" in done.stderr


@pytest.mark.parametrize(
    "flags", [{"url": "u", "bands": "2"}, {"serve": "h:1", "peer": "h:1"}, {"decode": "h:1"}]
)
def test_a_flag_of_another_measurement_is_refused(flags):
    with pytest.raises(BenchError, match="has no effect"):
        TransferSettings(**flags).check()
