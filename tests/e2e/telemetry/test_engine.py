"""What an engine tells of its requests and pages, step by step."""

from collections import defaultdict

from common.scheduler.requests import Observer
from common.wire.messages import Cancel, Claim
from common.worker.metrics import Tally, pages_by_state
from tests.support.scheduler import DIGEST, PEER, SOURCE, Rig


class Diary(Observer):
    def __init__(self):
        self.stages = defaultdict(list)

    def moved(self, sequence):
        self.stages[sequence.attempt].append(sequence.status)


def pages(rig):
    states = pages_by_state(rig.scheduler)
    assert sum(states.values()) == rig.pool.total
    return {state: count for state, count in states.items() if count}


def queued(rig):
    return rig.scheduler.stats()["queued_prompt_tokens"]


def test_prompt_tokens_are_queued_until_their_step_has_ended():
    rig = Rig("prefill", chunk=8)
    rig.prefill(1, 20)
    rig.schedule()
    assert queued(rig) == 20
    rig.settle()
    assert queued(rig) == 12
    rig.run()
    assert (queued(rig), pages(rig)) == (0, {"held": 5, "blank": 11})
    rig.receive(Claim(1, DIGEST), PEER)
    assert pages(rig) == {"leased": 5, "blank": 11}


def test_a_decode_worker_counts_only_the_prompts_that_it_computes():
    rig = Rig(cache=True)
    rig.generate(1, 12, 2, source=SOURCE)
    rig.generate(2, 9, 2)
    assert queued(rig) == 9
    rig.run()
    assert (queued(rig), pages(rig)) == (0, {"receiving": 3, "cached": 2, "blank": 11})


def test_a_cancelled_read_shows_as_quarantine_and_overlapping_reads_are_timed_once():
    rig = Rig()
    for attempt in 1, 2:
        rig.generate(attempt, 8, 2, source=SOURCE)
    rig.schedule()
    for attempt in 1, 2:
        rig.now += 1
        rig.offer(attempt, [0, 1])
    rig.receive(Cancel(1))
    assert pages(rig) == {"quarantined": 2, "receiving": 2, "blank": 12}
    for read in rig.reads:
        rig.now += 1
        rig.end_read(read)
    assert pages(rig) == {"receiving": 2, "blank": 14}
    assert rig.scheduler.stats()["transfer_seconds"] == 3


def test_a_retracted_request_goes_through_its_stages_again():
    diary = Diary()
    rig = Rig(pages=6, clip=1, reserve=0, observer=diary)
    for attempt in 1, 2:
        rig.generate(attempt, 4, 12)
    rig.run()
    start = ["decode_queue", "local_prefill", "decode"]
    assert sorted(diary.stages.values()) == [
        [*start, "ended"],
        [*start, "retracted", "local_prefill", "decode", "ended"],
    ]


def test_a_tally_is_cumulative_and_its_bounds_are_inclusive():
    tally = Tally((1, 2))
    tally.add(1, times=3)
    tally.add(5)
    assert (tally.buckets(), tally.sum) == ([("1.0", 3), ("2.0", 3), ("+Inf", 4)], 8)
