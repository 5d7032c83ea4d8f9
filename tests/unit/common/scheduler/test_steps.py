from random import Random

import pytest

from common.scheduler.requests import REMEMBER_SECONDS
from common.step import BAD_TOKEN, StepResult
from common.wire.messages import Cancel, Cause, Failed, Logprobs, Ping, Pong, Tokens
from tests.support.scheduler import PAGE, SOURCE, VOCABULARY, Rig


@pytest.mark.parametrize("seed", range(20))
def test_chunks_fill_each_step_and_cover_each_prompt_once(seed):
    random = Random(seed)
    chunk, prompts = random.randint(1, 20), [random.randint(1, 30) for _ in range(5)]
    rig = Rig(pages=64, chunk=chunk)
    for attempt, prompt in enumerate(prompts):
        rig.generate(attempt, prompt, 1)
    steps = rig.run()
    assert [token for step in steps for token in step.tokens] == [
        token for prompt in prompts for token in range(prompt)
    ]
    assert all(len(step.tokens) == chunk for step in steps[:-1])
    assert sum(len(step.samples) for step in steps) == 5
    for step in steps:
        ends = [*step.page_starts[1:], len(step.pages)]
        for row, start in enumerate(step.starts):
            assert ends[row] - step.page_starts[row] == -(-(start + step.counts[row]) // PAGE)


def test_a_running_request_has_a_token_in_every_step_of_a_long_prompt():
    rig = Rig(chunk=4)
    rig.generate(0, 2, 20)
    rig.generate(1, 22, 1)
    steps = rig.run()
    assert [(step.decodes, step.counts) for step in steps[:6]] == [(0, [2, 2])] + [(1, [1, 4])] * 5


def test_the_next_step_is_launched_before_this_ones_token_is_known():
    rig = Rig()
    rig.generate(0, 3, 1)
    rig.generate(1, 4, 9)
    _, second = rig.schedule()
    assert (second.tokens, second.starts, len(second.pages)) == ([~1], [4], 2)


def test_a_cancelled_request_keeps_its_pages_until_its_steps_have_ended():
    rig = Rig()
    rig.generate(0, 3, 9)
    rig.schedule()
    rig.receive(Cancel(0))
    rig.settle()
    assert rig.pool.tokens_used == PAGE
    rig.settle()
    assert (rig.pool.tokens_used, rig.output(0)) == (0, [])


def test_each_router_gets_one_message_a_step_with_its_own_rows():
    rig = Rig()
    for attempt, (router, new) in enumerate([(b"a", 5), (b"b", 5), (b"a", 5), (b"b", 1)]):
        rig.generate(attempt, 2, new, router=router)
    rig.schedule()
    rig.receive(Cancel(0))
    scored = Logprobs(-1.0, [], [])
    rig.engine.settle(StepResult([10, 11, 12, 13], {2: scored}), 0.0)
    assert sorted(rig.sent) == [
        (b"a", Tokens([2], [0], [12], {}, {0: scored})),
        (b"b", Tokens([1, 3], [0, 0], [11, 13], {1: "length"})),
    ]


def test_no_token_of_a_step_with_bad_logits_is_sent():
    rig = Rig()
    rig.generate(0, 2, 5)
    rig.generate(1, 2, 5)
    rig.schedule()
    rig.launched.popleft()
    rig.engine.settle(StepResult([3, BAD_TOKEN], {}), 0.0)
    rig.settle()
    assert not rig.seen(Tokens)
    assert [failed.cause for failed in rig.seen(Failed)] == [Cause.SICK] * 2
    assert (rig.lifecycle.state, rig.pool.tokens_used) == ("sick", 0)


@pytest.mark.parametrize(
    ("prompt", "new", "output", "reason"),
    [(2, 5, [VOCABULARY], "vocabulary"), (20, 5, [], "no room"), (2, 1, [3], "no token is left")],
)
def test_an_impossible_job_is_rejected(prompt, new, output, reason):
    rig = Rig(max_model_len=20)
    rig.generate(0, prompt, new, output=output)
    [failed] = rig.seen(Failed)
    assert failed.cause is Cause.REJECTED
    assert reason in failed.detail


def test_an_order_is_ignored_when_repeated_or_overtaken_by_its_cancel():
    rig = Rig()
    rig.receive(Cancel(0))
    for _ in range(2):
        rig.generate(0, 2, 2)
        rig.generate(1, 2, 2)
        rig.run()
        rig.engine.tick(rig.now)
        rig.now += REMEMBER_SECONDS
    assert (rig.output(0), rig.output(1)) == ([], [2, 3])
    assert not rig.scheduler.requests.knows(1)


def test_a_worker_tries_the_suspects_of_one_router_at_a_time():
    rig = Rig()
    rig.generate(0, 2, 9, router=b"a", suspect=True)
    assert [pong.attempts for pong in rig.seen(Pong)] == [[0]]
    rig.generate(1, 2, 9, router=b"b", suspect=True)
    rig.run(until=lambda: len(rig.output(0)) == 2)
    rig.generate(2, 2, 9, router=b"b", suspect=True)
    assert [(failed.attempt, failed.cause) for failed in rig.seen(Failed)] == [(1, Cause.BUSY)]


def test_a_pong_lists_only_the_asking_routers_attempts():
    rig = Rig()
    rig.generate(0, 2, 9, router=b"a")
    rig.generate(1, 2, 9, router=b"b")
    rig.receive(Ping([1]), b"b")
    assert [(pong.attempts, pong.requests_active) for pong in rig.seen(Pong)] == [([1], 2)]


def test_a_step_held_back_for_a_prefill_tells_the_loop_when_to_come_back():
    rig = Rig(yield_seconds=0.02)
    rig.now = 1.0
    rig.generate(0, 2, 9)
    rig.generate(1, 2, 9, SOURCE)
    assert len(rig.schedule()) == 1
    assert rig.engine.longest_wait(1.005, 0.05) == pytest.approx(0.015)
    rig.now = 1.021
    assert len(rig.schedule()) == 1
