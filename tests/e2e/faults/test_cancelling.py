"""Clients that leave, at the worst moments."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import psutil
import pytest

from tests.support.cluster import wait_until
from tests.support.fleet import Fleet

POOL = 512


@pytest.fixture(scope="module")
def shared():
    with Fleet(kv_tokens=POOL, clip_max_new_tokens=1, reserved_decode_tokens=1).start() as fleet:
        yield fleet


@pytest.fixture
def small(shared):
    yield shared
    shared.let_go()
    shared.prefills[0].thaw()
    shared.start()


def test_400_clients_leave_at_random_moments(small):
    def come_and_leave(seed):
        random = Random(seed)
        prompt = small.reference.random_prompt(random.randint(1, 200), seed)
        with closing(small.send_and_stay(prompt, 300)) as connection:
            if random.random() < 0.3:
                response = connection.getresponse()
                assert response.status == 200
                assert response.readline().startswith(b"data:")
            time.sleep(random.expovariate(20))

    with ThreadPoolExecutor(12) as clients:
        list(clients.map(come_and_leave, range(400)))

    small.assert_clean()
    assert small.incidents() == 0


def test_retracted_requests_are_cancelled_20_times_over(small):
    [decode] = small.decodes
    prompts = [small.reference.random_prompt(30, seed) for seed in range(10)]

    def memory_after(rounds):
        for _ in range(rounds):
            enough = decode.stats()["retractions"] + 3
            clients = [small.send_and_stay(prompt, 400) for prompt in prompts]
            wait_until(lambda enough=enough: decode.stats()["retractions"] >= enough, "retractions")
            for client in clients:
                client.close()
            small.wait_idle()
        return [psutil.Process(node.process.pid).memory_info().rss for node in small.nodes]

    early, late = memory_after(5), memory_after(15)

    assert max(after - before for before, after in zip(early, late, strict=True)) <= 16 << 20
    small.assert_clean()


def test_two_live_requests_with_one_client_given_id(small):
    cases = small.reference.cases([20, 30], 12)
    small.hold(small.decodes, "hold_step")

    def send(case):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return small.client.openai.completions.create(
            model=small.client.model,
            prompt=case.prompt,
            max_tokens=12,
            extra_headers={"X-Request-Id": "same"},
            extra_body=body | {"request_id": "same", "rid": "same"},
        )

    answers = small.background.map(send, cases)
    small.wait_active("decode", 2)
    small.let_go()

    assert [a.choices[0].token_ids for a in answers] == [case.expected for case in cases]


def cancel_with_a_read_in_flight(fleet):
    """Leaves the prefill worker frozen, with a read from it open that nobody wants any more."""
    [prefill], [decode] = fleet.prefills, fleet.decodes
    fleet.hand_off_once()  # A first read would wait for the frozen worker's handshake instead.
    fleet.hold([decode], "hold_read")
    with closing(fleet.send_and_stay(fleet.reference.random_prompt(POOL - 20, "A"), 8)):
        fleet.wait_holding([decode])
        prefill.freeze()
        fleet.let_go()
        wait_until(lambda: decode.switches.marked("reading"), "the read to begin")
    fleet.wait_active_on(decode, 0)
    assert decode.stats()["kv_tokens_used"] > 0, "the pages of an open read were freed"
    return prefill


def test_cancel_during_the_transfer_and_then_kill_prefill(small):
    cancel_with_a_read_in_flight(small).kill()

    small.assert_clean(seconds=15)


def test_a_cancelled_transfer_cannot_write_into_the_next_request(small):
    case = small.reference.case(POOL - 20, 16)
    prefill = cancel_with_a_read_in_flight(small)

    second = small.background.submit(small.client.assert_right, [case])
    small.wait_active_on(small.decodes[0], 1)
    prefill.thaw()

    second.result()
    small.assert_clean()
