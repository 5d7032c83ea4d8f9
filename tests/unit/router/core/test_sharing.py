"""What the router sends to a decode worker whose queue is full, and whom it lets in."""

import pytest

from common.wire.messages import Cause, Failed, Generate
from common.wire.request_class import RECENT_SECONDS, RequestClass
from router.api.http.admission import Admission, Reservation
from router.core.worker import CLASS_QUEUE, MIN_WORKER_QUEUE
from router.errors import ApiError
from tests.unit.router.core.rig import Rig, text

OPEN_ENDED = {"stop_token_ids": (2,)}


def wait(rig, seconds):
    for _ in range(round(seconds * 10)):
        rig.wait(0.1)
        for name in rig.workers:
            rig.pong(name)


def flooded(decode=1, policy="cache-aware", **sampling):
    rig = Rig(decode=decode, routing=policy)
    flood = [rig.submit(text(8, n), 5000, **sampling) for n in range(decode * 100)]
    wait(rig, RECENT_SECONDS + 1)
    return rig, flood


def test_sizes_are_alike_within_a_factor_of_four():
    assert RequestClass.of(3, 511, 63, True) == RequestClass.of(1, 1, 1, False)
    assert RequestClass.of(1024, 2048, 257, True) == (1024, 2048, 256, True)
    assert not RequestClass.of(1, 1, 5000, False).open_ended


@pytest.mark.parametrize("policy", ["cache-aware", "least-load", "round-robin", "power-of-two"])
@pytest.mark.parametrize("decode", [1, 12])
@pytest.mark.parametrize("max_tokens", [1, 4])
def test_another_class_passes_a_full_queue_within_a_tick(decode, policy, max_tokens):
    rig, _ = flooded(decode, policy)
    assert rig.streams == [MIN_WORKER_QUEUE] * decode
    short = rig.submit(text(8), max_tokens)
    rig.wait(0.1)
    assert short.current is not None


def test_that_room_is_bounded_and_comes_back():
    rig, _ = flooded()
    shorts = [rig.submit(text(8, -n), 4) for n in range(1, 50)]
    wait(rig, 1)
    assert rig.streams == [MIN_WORKER_QUEUE + CLASS_QUEUE]
    rig.start(shorts[0])
    wait(rig, 1)
    assert [short.current is not None for short in shorts].index(False) == CLASS_QUEUE + 1


def test_the_newest_of_unknown_length_is_sent_out_of_turn_and_takes_no_room_from_the_oldest():
    rig, flood = flooded(**OPEN_ENDED)
    short = rig.submit(text(8), 5000, **OPEN_ENDED)
    wait(rig, 0.3)
    assert short.current is not None
    assert flood[MIN_WORKER_QUEUE].current is None

    for sequence in flood[:MIN_WORKER_QUEUE]:
        rig.start(sequence)
    wait(rig, 0.1)
    assert all(sequence.current for sequence in flood[: MIN_WORKER_QUEUE + CLASS_QUEUE])
    order = rig.orders(flood[MIN_WORKER_QUEUE])[Generate].message
    assert order.job.waited > RECENT_SECONDS


def test_a_prompt_that_gave_way_is_planned_again_without_blame():
    rig = Rig()
    sequence = rig.submit(text(100), n=3)
    for _ in range(10):
        rig.receive("d0", Failed(sequence.forks[-1].current, Cause.PREEMPTED, ""))
    assert rig.routes == ["handoff"] * 11
    assert rig.streams == [3]


def test_small_requests_pass_limits_that_a_few_bodies_have_filled_by_a_quarter_at_most():
    admission = Admission(max_requests=16, max_bytes=1600)

    def enter(choices=1, size=0):
        reservation = Reservation(admission).__enter__()
        reservation.add_choices(choices, "n")
        reservation.add_bytes(size)
        return reservation

    large, small = enter(16, 1600), enter(1, 60)
    with pytest.raises(ApiError, match="--max-open-bytes"):
        small.add_bytes(41)
    with pytest.raises(ApiError, match="--max-requests"):
        small.add_choices(2, "n")
    enter(), enter()
    with pytest.raises(ApiError, match="--max-requests"):
        enter()

    large.__exit__()
    enter(13, 1500)
    assert (admission.requests, admission.further_choices, admission.bytes) == (4, 12, 1560)
