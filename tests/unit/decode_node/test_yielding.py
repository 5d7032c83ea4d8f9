"""A decode worker that shares its GPU waits for a burst of prompts, and not for later ones."""

import pytest

from common.wire.messages import Cancel
from tests.support.scheduler import SOURCE, Rig


def steps_in(rig, seconds):
    """How many steps of 10 ms the worker takes in so long."""
    steps = 0
    for _ in range(round(seconds * 100)):
        rig.now += 0.01
        rig.schedule()
        if rig.launched:
            rig.settle()
            steps += 1
    return steps


def streaming(**more):
    rig = Rig(pages=1000, reserve=0, yield_seconds=0.195, **more)
    steps_in(rig, 1)
    rig.generate(0, 2, 900)
    return rig


def test_a_burst_that_finds_the_worker_idle_is_waited_for_until_its_last_prompt():
    rig = streaming()
    rig.generate(1, 2, 9, SOURCE)
    assert steps_in(rig, 1) == 5
    rig.receive(Cancel(1))
    assert steps_in(rig, 1) == 100


def test_a_prompt_close_behind_the_others_belongs_to_their_burst():
    rig = streaming()
    assert steps_in(rig, 0.1) == 10
    rig.generate(1, 2, 9, SOURCE)
    assert steps_in(rig, 1) <= 6


@pytest.mark.parametrize(("always", "steps"), [(False, 100), (True, 6)])
def test_a_later_prompt_pauses_the_streams_only_if_that_was_asked_for(always, steps):
    rig = streaming(yield_always=always)
    steps_in(rig, 0.3)
    rig.generate(1, 2, 9, SOURCE)
    assert steps_in(rig, 1) == steps


def test_only_a_worker_without_requests_is_idle_again():
    rig = streaming()
    steps_in(rig, 0.3)
    rig.generate(1, 2, 9, SOURCE)
    steps_in(rig, 0.1)
    rig.receive(Cancel(0))
    steps_in(rig, 0.3)
    rig.generate(2, 2, 900)
    assert steps_in(rig, 1) == 100

    rig.receive(Cancel(1))
    rig.receive(Cancel(2))
    steps_in(rig, 0.3)
    rig.generate(3, 2, 900)
    rig.generate(4, 2, 9, SOURCE)
    assert steps_in(rig, 1) == 5
