"""Who waits and who gives way on one worker. Each token is its own position."""

from itertools import count

import pytest
from msgspec.structs import replace

from common.scheduler.prompt_order import passed_seconds
from common.wire.messages import Cancel, Cause, Claim, Failed, Fork, Generate, Prefill
from common.wire.request_class import PATIENCE_SECONDS, RECENT_SECONDS, RequestClass
from decode_node.preemption import STALL_SECONDS, TURN_SECONDS
from tests.support.scheduler import DIGEST, PEER, SOURCE, Rig, job

STEP = 0.05
SHORT, ENDLESS = 99, 5000


class Worker(Rig):
    def __init__(self, role="decode", **options):
        super().__init__(role, **{"pages": 20_000, "rows": 4} | options)

    def ask(self, attempt, prompt, new, choices=1, may_stop=False, source=None, forks=()):
        its = RequestClass.of(choices, prompt, new, may_stop)
        order = replace(job(attempt, 1, new), prompt=[attempt % 1000] * prompt, request_class=its)
        if self.scheduler.role.name == "decode":
            return self.receive(Generate(order, source, [Fork(fork, fork) for fork in forks]))
        self.receive(Prefill(order, handoff=True))
        self.receive(Claim(attempt, DIGEST), PEER)

    def work(self, seconds, cost=lambda step: STEP):
        end = self.now + seconds
        while self.now < end:
            self.schedule()
            self.now += cost(self.launched[0]) if self.launched else STEP
            if self.launched:
                self.settle()
            self.end_copies()

    @property
    def preemptions(self):
        return self.scheduler.stats()["preemptions"]


def flooded(requests=20, prompt=8, new=ENDLESS, choices=1, may_stop=False, **options):
    worker = Worker(**options)
    for attempt in range(requests):
        worker.ask(attempt, prompt, new, choices, may_stop)
    worker.work(RECENT_SECONDS + 1)
    return worker


TIGHT = {"pages": 300, "rows": 64, "reserve": 200}


@pytest.mark.parametrize("room", [{}, TIGHT, TIGHT | {"cache": True}, TIGHT | {"host": 600}])
@pytest.mark.parametrize("flood", [{}, {"choices": 1024}, {"may_stop": True}])
@pytest.mark.parametrize("short", [{"new": 10}, {"new": ENDLESS, "may_stop": True}])
def test_a_short_request_starts_within_a_second_and_costs_one_pause(room, flood, short):
    worker = flooded(**flood, **room)
    running, before = worker.with_pages, worker.preemptions
    worker.ask(SHORT, 8, **short)
    worker.work(1 + 10 * STEP)
    assert worker.output(SHORT)[:10] == list(range(8, 18))
    assert worker.preemptions == before + 1

    worker.receive(Cancel(SHORT))
    worker.work(1)
    assert len(worker.with_pages) >= len(running) - bool(room)
    for attempt in range(20):
        output = worker.output(attempt)
        assert output == list(range(8, 8 + len(output)))


def test_as_many_give_way_as_its_prompt_needs_and_nobody_if_all_would_not_do():
    worker = flooded(4, prompt=100, pages=260, reserve=0, clip=1, rows=8)
    assert worker.pool.free < 25
    worker.ask(SHORT, 400, 2)
    worker.work(1.5)
    assert (len(worker.output(SHORT)), worker.preemptions) == (2, 2)

    worker = Worker(pages=200, reserve=0, clip=1)
    worker.ask(0, 8, ENDLESS, choices=64)
    worker.ask(1, 500, 100)
    worker.work(TURN_SECONDS)
    worker.ask(SHORT, 400, 2)
    worker.work(2)
    assert (worker.output(SHORT), worker.preemptions) == ([], 0)


def test_the_choices_of_a_short_request_start_together():
    worker = flooded(rows=8)
    worker.ask(SHORT, 8, 5, choices=3, forks=[100, 101])
    worker.work(1)
    assert [len(worker.output(attempt)) for attempt in (SHORT, 100, 101)] == [5] * 3


@pytest.mark.parametrize(("new", "may_stop"), [(512, False), (256, True), (ENDLESS, False)])
def test_equals_never_preempt_each_other_and_start_in_order(new, may_stop):
    worker = Worker()
    for attempt in range(12):
        worker.ask(attempt, 8, new, may_stop=may_stop)
        worker.work(1)
    assert (worker.preemptions, worker.with_pages) == (0, {0, 1, 2, 3})


def test_a_burst_of_unknown_lengths_is_probed_only_while_it_is_recent():
    worker = flooded(200, may_stop=True, rows=64)
    probes = worker.preemptions
    assert 0 < probes <= RECENT_SECONDS / PATIENCE_SECONDS
    worker.work(30)
    assert worker.preemptions == probes


def test_while_requests_end_a_probe_pauses_nobody_and_takes_every_other_row_at_most():
    worker = Worker()
    for attempt in range(40):
        worker.ask(attempt, 8, ENDLESS, may_stop=True)
        worker.work(0.001)
    before, started = worker.preemptions, []
    for attempt in range(100, 110):
        worker.ask(attempt, 8, ENDLESS, may_stop=True)
        worker.receive(Cancel(min(running := worker.with_pages)))
        worker.work(STALL_SECONDS / 2)
        started += worker.with_pages - running
    assert worker.preemptions == before
    assert sum(attempt >= 100 for attempt in started) == 5


@pytest.mark.parametrize("rows", [1, 8])
def test_short_requests_without_end_leave_a_long_one_its_share(rows):
    worker = flooded(8, choices=8, rows=rows)
    before = sum(len(worker.output(attempt)) for attempt in range(8))
    for attempt in range(100, 500):
        worker.ask(attempt, 8, 15)
        worker.work(STEP)
    generated = sum(len(worker.output(attempt)) for attempt in range(8)) - before
    assert 0.3 < generated / (400 * rows) < 0.7


def test_prompts_that_wait_for_prefill_go_back_to_the_router_except_the_oldest():
    worker = Worker(rows=4)
    worker.ask(0, 3000, 100, source=SOURCE)
    worker.ask(1, 3000, 100, source=SOURCE)
    worker.ask(2, 3000, 100, source=SOURCE, forks=[3])
    worker.work(TURN_SECONDS)
    worker.ask(SHORT, 8, 4, source=SOURCE)
    worker.work(1)
    assert [(f.attempt, f.cause) for f in worker.seen(Failed)] == [
        (3, Cause.PREEMPTED),
        (2, Cause.PREEMPTED),
    ]
    assert worker.with_pages == {0, 1, SHORT}

    worker = Worker(rows=1)
    worker.ask(0, 3000, 100, source=SOURCE)
    worker.ask(SHORT, 8, 4, source=SOURCE)
    worker.work(5)
    assert worker.with_pages == {0}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_classes_of_prompts_take_turns_by_the_step(role):
    worker = Worker(role, rows=1000)
    worker.ask(0, 6400, 2)
    worker.work(10 * STEP)
    worker.ask(SHORT, 8, 2)
    worker.work(3.5 * STEP)
    assert worker.output(SHORT)

    for attempt in range(100, 500):
        worker.ask(attempt, 64, 1)
    worker.work(passed_seconds(6400) - worker.now + 2 * 90 * STEP)
    assert worker.output(0)
    assert not worker.output(499)


def test_a_prompt_that_lacks_pages_is_passed_only_while_a_long_one_is_computed():
    worker = Worker("prefill", pages=1000)
    worker.ask(0, 2400, 2)
    worker.work(STEP)  # Otherwise the next prompt, which is shorter, would begin first.
    worker.ask(1, 2000, 2)
    worker.work(5 * STEP)
    worker.ask(SHORT, 8, 2)
    worker.work(5 * STEP)
    assert (worker.with_pages, len(worker.output(SHORT))) == ({0, SHORT}, 1)

    worker.work(50 * STEP)
    worker.ask(100, 8, 2)
    worker.work(5 * STEP)
    assert worker.with_pages == {0, SHORT}
    worker.receive(Cancel(0))
    worker.work(5 * STEP)
    assert worker.with_pages == {1, SHORT, 100}


def gpu(step):
    """An H100 with Qwen3-8B, roughly."""
    return 0.005 + 0.00004 * len(step.tokens)


def cpu(step):
    return 0.02 + 0.008 * len(step.tokens)


@pytest.mark.parametrize("sizes_before", [[1], [4, 16]])
@pytest.mark.parametrize(
    ("cost", "streams", "load"),
    [(gpu, 1, 0), (gpu, 24, 0.18), (gpu, 100, 0.79), (gpu, 200, 1), (cpu, 1, 0), (cpu, 24, 1)],
)
def test_the_load_is_how_far_streams_slow_each_other(cost, streams, load, sizes_before):
    worker, attempts = Worker(rows=10_000, pages=1_000_000), count()
    for size in *sizes_before, streams:
        for attempt in worker.with_pages:
            worker.receive(Cancel(attempt))
        for _ in range(size):
            worker.ask(next(attempts), 1, ENDLESS)
        for _ in range(40):
            worker.work(1e-9, cost)
    assert worker.scheduler.role.load(computing=True) == pytest.approx(load, abs=0.02)
    assert worker.scheduler.role.load(computing=False) <= streams / 10_000


def test_one_stream_is_no_load_however_slow_it_gets():
    worker = Worker(rows=256)
    worker.ask(0, 1, ENDLESS)
    worker.work(1, lambda step: 0.01)
    worker.work(10, lambda step: 0.2)
    assert worker.scheduler.role.load(computing=True) < 0.01
