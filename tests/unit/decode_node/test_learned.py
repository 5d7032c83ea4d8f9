from types import SimpleNamespace

import pytest

from common.scheduler.sequence import Sequence
from decode_node.learned import ENOUGH, REMEMBERED, LearnedEstimates
from tests.support.scheduler import Rig, job


def having_seen(lengths, clip=4096, reserve=512):
    estimates = LearnedEstimates(clip, reserve)
    for length in lengths:
        estimates.ended(SimpleNamespace(generated=length))
    return estimates


def predictions(estimates, generated=0, new=4096):
    jobs = [job(attempt, 5, new, output=[0] * generated) for attempt in range(200)]
    return {estimates.still_to_come(Sequence(each, b"", 0.0)) for each in jobs}


def admitted_at_once(estimates):
    rig = Rig(pages=200, rows=64, estimates=estimates)
    for attempt in range(64):
        rig.generate(attempt, 8, 400)
    rig.schedule()
    return len(rig.with_pages)


def test_a_prediction_goes_by_the_outputs_that_got_further():
    estimates = having_seen([10] * 90 + [100] * 10)
    assert predictions(estimates) == {10, 100}
    assert predictions(estimates, generated=10) == {90}
    assert predictions(estimates, generated=100) == {512}


@pytest.mark.parametrize(("clip", "new"), [(30, 4096), (4096, 30)])
def test_it_is_never_above_the_clipped_estimate(clip, new):
    assert predictions(having_seen([100] * ENOUGH, clip), new=new) == {30}


def test_old_outputs_are_forgotten():
    assert predictions(having_seen([900] * REMEMBERED + [7] * REMEMBERED)) == {7}


def test_admission_is_the_clipped_one_until_enough_outputs_have_ended():
    assert admitted_at_once(having_seen([8] * (ENOUGH - 1))) == admitted_at_once(None) == 1
    assert admitted_at_once(having_seen([8] * ENOUGH)) == 50


def test_what_is_admitted_on_true_predictions_is_never_retracted():
    rig = Rig(pages=60, rows=64, estimates=having_seen([1000] * ENOUGH))
    lengths = {attempt: 3 + attempt * 37 % 90 for attempt in range(50)}
    for attempt, length in lengths.items():
        rig.generate(attempt, 1 + attempt % 11, length)
    rig.run()
    assert {attempt: len(rig.output(attempt)) for attempt in lengths} == lengths
    assert rig.scheduler.stats()["retractions"] == 0
