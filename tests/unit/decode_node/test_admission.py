from random import Random

import pytest

from common.scheduler.sequence import Sequence
from common.wire.messages import Cancel, Cause, Failed, Tokens
from decode_node.admission import Estimates
from decode_node.waiting import OVERTAKE_SECONDS
from tests.support.scheduler import PAGE, ROUTER, SOURCE, Rig, job


def pages(tokens):
    return -(-tokens // PAGE)


@pytest.mark.parametrize(
    ("new", "generated", "estimate", "headroom"),
    [(5, 0, 5, 5), (30, 0, 30, 10), (900, 0, 100, 10), (900, 500, 100, 10), (30, 27, 30, 3)],
)
def test_estimate_and_headroom(new, generated, estimate, headroom):
    sequence = Sequence(job(1, 8, new, output=[1] * generated), ROUTER, 0.0)
    estimates = Estimates(clip=100, reserve=10)
    assert (estimates.output(sequence), estimates.headroom(sequence)) == (estimate, headroom)


@pytest.mark.parametrize("seed", range(100))
def test_a_request_is_admitted_exactly_when_both_conditions_hold(seed):
    random = Random(seed)
    total, clip, reserve = random.randint(4, 30), random.randint(1, 60), random.randint(0, 20)
    # With no room for a chunk nothing is computed, and admission is seen alone.
    rig = Rig(pages=total, rows=100, chunk=0, clip=clip, reserve=reserve)
    promised = in_transfer = 0
    for attempt in range(12):
        prompt, new = random.randint(1, total * PAGE // 2), random.choice([1, 5, 20, 9000])
        source = random.choice([None, SOURCE])
        estimate = min(new, total * PAGE - prompt, clip)
        needed = pages(prompt + min(estimate, reserve))
        fits = promised + needed <= total and pages(prompt + estimate) <= total - in_transfer
        rig.generate(attempt, prompt, new, source)
        rig.schedule()
        assert (attempt in rig.with_pages) == fits
        if fits:
            promised += needed
            in_transfer += pages(prompt) if source else 0
        else:
            rig.receive(Cancel(attempt))


@pytest.mark.parametrize("seed", range(30))
def test_an_idle_worker_admits_anything_that_fits_and_ends_it_at_the_pool(seed):
    random = Random(seed)
    rig = Rig(pages=6, clip=random.choice([1, 9, 4096]), reserve=random.choice([0, 3, 512]))
    prompt = random.choice([1, 23, random.randint(1, 23)])
    rig.generate(1, prompt, 9000)
    rig.run()
    assert rig.output(1) == list(range(prompt, 24))
    assert rig.seen(Tokens)[-1].finished == {0: "length"}
    assert (rig.pool.tokens_used, rig.scheduler.stats()["retractions"]) == (0, 0)


@pytest.mark.parametrize("prompt", [24, 25])
def test_a_prompt_that_can_never_fit_is_rejected_at_once(prompt):
    rig = Rig(pages=6)
    rig.generate(1, prompt, 5)
    assert [failed.cause for failed in rig.seen(Failed)] == [Cause.REJECTED]
    assert rig.scheduler.stats()["requests_active"] == 0


def test_no_more_run_than_a_step_has_rows():
    rig = Rig(rows=2)
    for attempt in range(5):
        rig.generate(attempt, 2, 3)
    assert max(len(step.starts) for step in rig.run()) == 2
    assert [rig.output(attempt) for attempt in range(5)] == [[2, 3, 4]] * 5


def test_short_requests_pass_a_long_one_only_for_a_while():
    rig = Rig(pages=10, clip=1)
    for attempt, prompt in enumerate([11, 35, 3]):
        rig.generate(attempt, prompt, 4, SOURCE)
    rig.schedule()
    assert rig.with_pages == {0, 2}
    rig.now += OVERTAKE_SECONDS
    rig.generate(3, 3, 4, SOURCE)
    rig.receive(Cancel(2))
    rig.schedule()
    assert rig.with_pages == {0}
    rig.receive(Cancel(0))
    rig.schedule()
    assert rig.with_pages == {1, 3}


def test_a_retraction_does_not_renew_the_time_for_passing():
    rig = Rig(pages=6, clip=1, reserve=0)
    rig.generate(0, 4, 100)
    rig.generate(1, 4, 100)
    rig.generate(2, 23, 1)
    rig.run(until=lambda: rig.scheduler.stats()["retractions"])
    rig.settle()
    rig.schedule()
    assert rig.with_pages == {0}
    rig.now += OVERTAKE_SECONDS
    rig.receive(Cancel(1))
    rig.generate(3, 1, 1)
    rig.settle()
    rig.schedule()
    assert rig.with_pages == {0}


def test_the_request_with_the_fewest_tokens_is_retracted_and_resumes_first():
    rig = Rig(pages=9, clip=1, reserve=0)
    for attempt, generated in enumerate([5, 1, 3]):
        rig.generate(attempt, 8 - generated, 20, output=range(8 - generated, 8))
    rig.run(until=lambda: rig.scheduler.stats()["retractions"])
    assert rig.with_pages == {0, 2}
    rig.generate(3, 1, 2)
    rig.run(until=lambda: 3 in rig.with_pages)
    assert 1 in rig.with_pages
    rig.run()
    assert [rig.output(attempt) for attempt in range(3)] == [
        list(range(8, end)) for end in (23, 27, 25)
    ]
    assert rig.pool.tokens_used == 0
