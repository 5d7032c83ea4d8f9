"""Workers that are alive but cannot compute, and healthy ones that only look so."""

import time

import openai
import pytest

from common.wire.messages import SILENCE_SECONDS
from tests.e2e.faults.saboteur import POISON
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet, Streams


def test_a_decode_worker_whose_logits_turn_to_nan_leaves_the_fleet():
    with Fleet().start(decode=2) as fleet:
        streams = Streams(fleet)
        sick = streams.begin_and_hold_halfway()[0]

        sick.switches.set("nan")
        fleet.hold(fleet.decodes, "hold_step", float("inf"))

        streams.assert_undisturbed()
        assert fleet.failovers(cause="sick") > 0
        assert not fleet.is_ready(sick)
        assert "not numbers" in sick.http.get("/health").text
        assert sick.status("/health") == 503
        fleet.assert_clean()


def test_when_prefill_fails_a_batch_decode_frees_its_pages_at_once():
    with Fleet().start() as fleet:
        streams, [decode], [failing] = Streams(fleet), fleet.decodes, fleet.prefills
        fleet.hold([failing], "hold_step")
        streams.begin()
        fleet.wait_active("decode", len(streams))
        fleet.wait_active("prefill", len(streams))
        assert decode.stats()["kv_tokens_used"] > 0

        failing.switches.set("fail_step")
        failing.switches.set("hold_step", float("inf"))

        streams.assert_undisturbed()
        assert fleet.failovers(cause="unlisted") == 0, "it took a timeout"
        assert failing.status("/health") == 503
        fleet.wait_active("decode", 0)
        wait_until(lambda: not decode.stats()["kv_tokens_used"], "pages", SILENCE_SECONDS / 2)


def test_a_stuck_engine_fails_health_and_its_streams_move():
    with Fleet() as fleet:
        stuck = fleet.add_decode(step_timeout=SILENCE_SECONDS)
        streams = Streams(fleet.start(decode=2))
        streams.begin_and_hold_halfway()
        fleet.decodes[1].switches.clear()

        streams.assert_undisturbed()

        assert stuck.status("/health") == 503
        assert "--step-timeout" in stuck.http.get("/health").text
        assert not fleet.is_ready(stuck)
        fleet.let_go()
        fleet.wait_ready().assert_clean()


def test_a_long_forward_pass_is_not_taken_for_a_fault():
    with Fleet().start() as fleet:
        streams = Streams(fleet)
        fleet.hold(fleet.prefills, "hold_step")
        streams.begin()
        fleet.wait_holding(fleet.prefills)

        time.sleep(SILENCE_SECONDS + 2)
        fleet.let_go()

        streams.assert_undisturbed()
        assert (fleet.incidents(), fleet.failovers()) == (0, 0)


def test_probes_answer_while_the_longest_prompts_wait_and_are_computed():
    length = 8192
    with Fleet(kv_tokens=2 * length, max_model_len=length, chunk_tokens=2048).start() as fleet:

        def probe():
            for node in fleet.nodes:
                assert (node.status("/health"), node.status("/ready")) == (200, 200)
            return fleet.total("decode", "handoffs")

        fleet.hold(fleet.prefills, "hold_step")
        prompts = [fleet.reference.random_prompt(length - 2, seed) for seed in range(16)]
        clients = [fleet.send_and_stay(prompt, 2) for prompt in prompts]
        fleet.wait_holding(fleet.prefills)
        fleet.wait_active("prefill", len(prompts))

        # The step cannot end yet, so a probe that waited for it would never be answered.
        assert probe() == 0
        fleet.let_go()
        wait_until(probe, "a prompt to be handed off", 120)

        assert fleet.incidents() == 0
        for client in clients:
            client.close()
        fleet.wait_idle(60)


def test_a_worker_far_slower_than_its_peer_is_taken_out():
    with Fleet(kv_tokens=1 << 16).start(decode=2) as fleet:
        slow, healthy = fleet.decodes
        slow.switches.set("slow_step", 2)
        healthy.switches.set("slow_step", 0.05)  # Or it would take a whole core meanwhile.
        clients = [fleet.send_and_stay([30 + index], 20_000) for index in range(4)]

        wait_until(lambda: fleet.incidents(kind="worker_slow"), "it to be noticed", 90)

        assert (fleet.is_ready(slow), fleet.is_ready(healthy)) == (False, True)
        fleet.wait_active_on(healthy, len(clients))
        for client in clients:
            client.close()


def test_a_request_that_kills_workers_fails_alone():
    with Fleet().start() as fleet:
        streams = Streams(fleet)
        streams.begin_and_hold_halfway()
        poisoned = fleet.background.submit(fleet.client.complete, POISON, 8)
        wait_until(lambda: not fleet.prefills[0].alive, "the first death")
        fleet.let_go()

        def restart_the_dead():
            for worker in fleet.workers:
                if not worker.alive:
                    worker.kill()
                    worker.start()
            return poisoned.done()

        wait_until(restart_the_dead, "the request to be given up", 120)

        with pytest.raises(openai.APIStatusError, match="not tried again"):
            poisoned.result()
        streams.assert_undisturbed()
        assert fleet.incidents(kind="poison_request") == 1
        assert fleet.incidents(kind="worker_died") <= 5
        fleet.start().assert_clean()


def test_bad_requests_count_against_no_worker():
    with Fleet().start() as fleet:
        for prompt, fields in [([10**6], {}), ([30] * 5000, {}), ([30], {"top_p": 7})] * 10:
            with pytest.raises(openai.BadRequestError):
                fleet.client.complete(prompt, 4, **fields)

        assert fleet.incidents() == 0
        assert all(map(fleet.is_ready, fleet.workers))
