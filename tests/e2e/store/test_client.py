"""A rank's client and a real store, without a model."""

import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from baton.up.process import reserve_ports
from common.wire.address import Address
from common.wire.secret import Secret
from kvtransfer.store.pages import seal
from tests.support.cluster import assert_all_end, environment, wait_until
from tests.support.store import Pages, Store

PAGE_BYTES = (17 << 20) + 12
"""Over the 16 MiB into which Mooncake cuts an object, and not made of whole words."""
OVERWRITE = """
import os, sys
from common.wire.address import Address
from kvtransfer.gate import Access
from kvtransfer.store.engine import StoreEngine

engine = StoreEngine("tcp", Access(), None)
client, name = engine.join(Address.parse(sys.argv[1])), sys.argv[2]
place = client.batch_get_replica_desc([name])[name][0].get_memory_descriptor().buffer_descriptor
write = engine._engine.transfer_sync_write
os._exit(write(place.transport_endpoint, engine.base, place.buffer_address + 5000, 64))
"""
KILLED_AT_ONCE = """
import sys, time
from common.wire.address import Address
from kvtransfer.gate import Access
from kvtransfer.store.client import ClientSettings, StoreClient

settings = ClientSettings(Address("127.0.0.1", int(sys.argv[1])), Access())
client = StoreClient([sys.executable, "-m", "kvtransfer.store.child"], settings, 4096)
while not client._child:
    time.sleep(0.01)
print(client._child.process.pid, flush=True)
time.sleep(60)
"""


@pytest.fixture(scope="module")
def store():
    with Store(gb=0.1) as store:
        yield store


@pytest.fixture(scope="module")
def pages(store):
    with Pages(store, 4, PAGE_BYTES) as pages:
        pages.slots[:2] = np.random.default_rng(0).integers(256, size=(2, PAGE_BYTES), dtype="u1")
        yield pages.wait_joined()


def test_removing_pages_leaves_the_others(pages):
    assert pages.run("save", [b"removed", b"kept"], [0, 1]) == [True, True]
    assert pages.run("find", [b"removed"]) == [True]  # That gives it a lease.
    assert pages.run("remove", [b"removed", b"absent"]) == [False, False]
    assert pages.run("find", [b"removed", b"kept"]) == [False, True]
    pages.run("clear", [])


def test_pages_come_back_intact_and_only_under_their_own_names(pages):
    assert pages.run("save", [b"a", b"b"], [0, 1]) == [True, True]
    assert pages.run("save", [b"a"], [0]) == [True]
    assert pages.run("find", [b"a", b"c", b"b"]) == [True, False, True]
    assert pages.run("find", [b"a"], prefix="other/") == [False]
    assert pages.run("load", [b"b", b"a"], [2, 3]) == [True, True]
    assert (pages.slots[2:] == pages.slots[1::-1]).all()
    assert pages.run("load", [b"c", b"a"], [2, 3]) == [False, True]
    assert pages.run("clear", []) == []
    assert pages.run("find", [b"a", b"b"]) == [False, False]


def test_a_page_that_was_overwritten_in_the_store_is_a_miss_and_is_removed(store, pages):
    """As by a write that lands after its sender has died."""
    assert pages.run("save", [b"damaged", b"whole"], [0, 1]) == [True, True]
    info = store.get("/info")
    master = f"{Address.parse(info['segment']).host}:{info['master_port']}"
    name = "test/" + b"damaged".hex()
    command = [sys.executable, "-c", OVERWRITE, master, name]
    subprocess.run(command, env=store.env, check=True)
    assert pages.run("load", [b"damaged", b"whole"], [2, 3]) == [False, True]
    assert pages.run("find", [b"damaged", b"whole"]) == [False, True]


def test_a_seal_covers_the_name_and_the_order_and_every_end_of_a_page():
    page = np.random.default_rng(1).integers(256, size=3 * 4096 + 5, dtype="u1")
    swapped = np.concatenate([page[4096:8192], page[:4096], page[8192:]])
    changed = [page ^ (np.arange(len(page)) == at).astype("u1") for at in (0, 8191, len(page) - 1)]
    seals = [seal("a", each) for each in (page, swapped, *changed)] + [seal("b", page)]
    assert len(set(seals)) == len(seals)


def test_a_full_store_makes_room_for_new_pages(pages):
    keys = [b"%d" % number for number in range(8)]
    for key in keys:
        wait_until(lambda key=key: pages.run("save", [key], [0]) == [True], "room in the store")
    held = pages.run("find", keys)
    assert held[-1]
    assert sum(held) <= 5


def test_a_load_from_a_frozen_store_fails_and_writes_nothing_afterwards(store, pages, monkeypatch):
    pages.run("clear", [])
    assert pages.run("save", [b"a"], [0]) == [True]
    with monkeypatch.context() as patch:
        patch.setattr("kvtransfer.store.client.JOB_SECONDS", 0.5)
        store.freeze()  # Its master still answers, so the read begins.
        assert pages.run("load", [b"a"], [2]) is None
    pages.slots[2] = 0
    store.thaw()
    assert pages.wait_joined().run("load", [b"a"], [3]) == [True]
    assert not pages.slots[2].any()


def test_a_client_ends_with_a_worker_that_is_killed_as_it_starts():
    (absent,) = reserve_ports(1)
    command = [sys.executable, "-c", KILLED_AT_ONCE, str(absent.getsockname()[1])]
    with absent, subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as worker:
        child = psutil.Process(int(worker.stdout.readline()))
        worker.kill()
        try:
            assert_all_end([child])
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def test_only_those_with_the_secret_are_told_where_the_store_is(store, capfd):
    with Pages(store, 1, 4096, Secret("another secret for tests")) as stranger:
        wait_until(lambda: "another cluster secret" in capfd.readouterr().err, "the warning")
        assert stranger.run("find", [b"a"]) is None


def test_the_store_ends_with_its_master_and_the_master_with_the_store(store, pages):
    assert store.metric("master_total_capacity_bytes") == pytest.approx(0.1e9, rel=0.01)
    store.master.kill()
    assert "master ended" in store.wait_for_error()
    assert pages.run("find", [b"a"]) is None
    master = store.restart().master
    assert pages.wait_joined().run("find", [b"a"]) == [False]
    store.drain()
    assert store.process.exit_code(wait=10) == 0
    assert_all_end([master])


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"gb": 1e6}, "exceeds the available memory"), ({"host": "0.0.0.0"}, "set a cluster secret")],
)
def test_bad_settings_are_refused(flags, message):
    store = Store(**flags)
    del store.env["BATON_SECRET"]
    with store:
        assert message in store.wait_for_error()
