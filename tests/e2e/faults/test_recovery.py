"""Processes and links that fail and come back."""

import signal
import threading

import pytest

from tests.support.cluster import wait_until
from tests.support.fleet import OUTPUT, PROMPT, Fleet, Streams


def test_prefill_is_killed_and_restarted_10_times_under_load():
    with Fleet().start() as fleet:
        [prefill], [decode], enough = fleet.prefills, fleet.decodes, threading.Event()
        cases, instance = fleet.reference.cases([20, 150, 300], 30), decode.get("/info")["instance"]

        def load():
            while not enough.is_set():
                fleet.client.assert_right(cases, stream=True)

        loading = fleet.background.submit(load)
        try:
            for _ in range(10):
                prefill.restart()
                fleet.hand_off_once()
        finally:
            enough.set()

        loading.result()
        assert decode.get("/info")["instance"] == instance
        fleet.assert_clean()


def test_a_pair_recovers_from_a_cut_transfer_without_a_restart():
    with Fleet().start() as fleet:
        streams, [prefill], [decode] = Streams(fleet), fleet.prefills, fleet.decodes
        fleet.hold([decode], "hold_read")
        streams.begin()
        fleet.wait_holding([decode])
        prefill.freeze()  # So that the read is still open when it is cut.
        fleet.let_go()
        wait_until(lambda: decode.switches.marked("reading"), "the read to begin")

        decode.switches.set("cut")
        wait_until(lambda: decode.switches.marked("was_cut"), "the cut")
        prefill.thaw()

        streams.assert_undisturbed()
        assert fleet.failovers() > 0
        fleet.hand_off_once(seconds=60)
        fleet.assert_clean()


def test_a_worker_rejoins_on_a_new_address(tmp_path):
    """The router is given a name, which this test resolves."""
    with Fleet() as fleet:
        hosts, prefill, old = tmp_path / "hosts", fleet.add_prefill(), fleet.add_decode()
        hosts.write_text("127.0.0.1")
        router = fleet.add_router()
        router.module, router.env["BATON_TEST_HOSTS"] = "tests.e2e.faults.resolver", str(hosts)
        router.flags["decode"] = [f"decode.test:{old.port}"]
        streams = Streams(fleet.start())
        streams.begin_and_hold_halfway()

        old.kill()
        new = fleet.add_decode(host="127.0.0.2", port=old.port).start()
        hosts.write_text("127.0.0.2")

        streams.assert_undisturbed()
        assert new.stats()["handoffs"] == len(streams)
        addresses = {prefill.address, new.address}
        wait_until(lambda: {w["address"] for w in router.get("/workers")} == addresses, "the list")


def test_a_draining_worker_hands_over_what_outlasts_its_grace_period():
    with Fleet(drain_timeout=0.5).start(decode=2) as fleet:
        streams = Streams(fleet)
        leaving = streams.begin_and_hold_halfway()[0]

        leaving.drain()

        assert leaving.wait_for_exit() == 0
        fleet.let_go()
        streams.assert_undisturbed()
        assert fleet.failovers(cause="draining") == fleet.failovers() > 0


def test_a_second_ctrl_c_ends_a_draining_worker():
    with Fleet(drain_timeout=600).start(decode=2) as fleet:
        streams = Streams(fleet)
        leaving = streams.begin_and_hold_halfway()[0]

        leaving.process.signal(signal.SIGINT)
        wait_until(lambda: leaving.status("/ready") == 503, "it to turn unready")
        leaving.process.signal(signal.SIGINT)

        assert leaving.wait_for_exit() == -signal.SIGINT
        fleet.let_go()
        streams.assert_undisturbed()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_workers_drop_the_requests_of_a_dead_router_and_keep_the_others(fault):
    with Fleet(kv_tokens=1 << 15).start(routers=2) as fleet:
        case = fleet.reference.case(PROMPT, OUTPUT)
        fleet.hold(fleet.prefills, "hold_step")
        clients = [fleet.send_and_stay(case.prompt, 30_000) for _ in range(3)]
        survivor = fleet.background.submit(fleet.routers[1].client.assert_right, [case])
        fleet.wait_active("prefill", 4)
        fleet.wait_active("decode", 4)

        getattr(fleet.routers[0], fault)()

        fleet.wait_active("prefill", 1)
        fleet.wait_active("decode", 1)
        fleet.let_go()
        survivor.result()
        fleet.wait_idle()
        for client in clients:
            client.close()


def test_a_draining_router_finishes_its_streams():
    with Fleet().start() as fleet:
        streams, [router] = Streams(fleet), fleet.routers
        streams.begin_and_hold_halfway()

        router.drain()
        wait_until(lambda: router.status("/ready") == 503, "it to turn unready")
        fleet.let_go()

        streams.assert_undisturbed()
        assert router.wait_for_exit() == 0
