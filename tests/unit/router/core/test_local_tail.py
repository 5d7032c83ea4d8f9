"""When a decode worker computes the end of a prompt itself, and what follows if it cannot."""

from typing import get_args

import pytest

from common.wire.messages import CacheChanges, Cause, Failed, Generate, Prefill, Tokens
from router.core.actions import Incident, Replanned
from router.core.policy import TAILS_AT_ONCE, Routing
from tests.unit.router.core.rig import PAGE, Rig, keys, text

PREFIX = text(100 * PAGE)


def warm(**policy):
    rig = Rig(**policy)
    rig.cache("d0", PREFIX)
    return rig


@pytest.mark.parametrize("routing", get_args(Routing))
def test_a_short_tail_needs_no_prefill_worker_and_a_longer_one_does(routing):
    rig = warm(routing=routing)
    rig.submit(PREFIX + text(512, 1), n=3)
    [order] = [send.message for send in rig.sent(Generate | Prefill)]
    assert (order.source, order.tail, len(order.forks)) == (None, 512, 2)

    rig.submit(PREFIX + text(513, 2))
    assert rig.routes == ["local_tail", "handoff"]
    assert rig.sent(Generate)[-1].message.tail is None


@pytest.mark.parametrize(
    ("policy", "prompt", "fields"),
    [
        ({}, text(5, 1), {}),
        ({}, PREFIX[:PAGE], {}),  # Its only page holds its last token.
        ({}, PREFIX, {"salt": "other"}),
        ({}, PREFIX, {"logprobs": 0, "score_prompt": True, "n": 2}),
        ({"local_prefill_tokens": 0}, PREFIX, {}),
        ({"local_prefill_tokens": PAGE - 1}, PREFIX, {}),
        ({"info": {"version": "1"}}, PREFIX, {"version": "1"}),
    ],
)
def test_these_go_to_prefill(policy, prompt, fields):
    rig = warm(**policy)
    rig.submit(prompt, **fields)
    assert rig.routes == ["handoff"]


@pytest.mark.parametrize("pieces", [1, 10])
def test_a_prefix_is_found_after_the_index_has_forgotten_its_first_page(pieces):
    rig, chain = Rig(cache_index_pages=50), keys(PREFIX)
    size = len(chain) // pieces
    for piece in range(pieces):
        rig.receive("d0", CacheChanges(piece + 1, chain[piece * size :][:size], []))
    assert chain[0] not in rig.workers["d0"].cache.keys
    rig.submit([*PREFIX, 1])
    assert rig.routes == ["local_tail"]


def test_a_prefix_is_found_though_the_news_of_its_first_page_was_lost():
    rig = Rig()
    rig.receive("d0", CacheChanges(2, keys(PREFIX)[1:], []))
    rig.submit([*PREFIX, 1])
    assert rig.routes == ["local_tail"]


def test_a_salt_finds_its_own_pages_and_reaches_the_worker_with_every_choice():
    rig = Rig()
    rig.cache("d0", PREFIX, salt="tenant")
    sequence = rig.submit(PREFIX, salt="tenant", n=2)
    assert rig.routes == ["local_tail"]
    assert {choice.job(1, False, 0.0).cache_salt for choice in sequence.forks} == {"tenant"}


def test_tails_beyond_the_budget_go_to_prefill_until_one_is_computed():
    rig = warm()
    first, *_ = [rig.submit(PREFIX + text(512, seed)) for seed in range(1, TAILS_AT_ONCE + 2)]
    assert rig.routes == ["local_tail"] * TAILS_AT_ONCE + ["handoff"]
    rig.start(first)
    rig.submit(PREFIX + text(512, 99))
    assert rig.routes[-1] == "local_tail"


def test_a_worker_that_computes_whole_prompts_anyway_is_given_no_limit():
    rig = warm(prefill=0, decode=2)
    assert rig.where(rig.submit(PREFIX)) == (None, "d0")
    assert rig.routes == ["decode_only"] and rig.sent(Generate)[0].message.tail is None


@pytest.mark.parametrize("n", [1, 3])
def test_a_refused_tail_goes_through_prefill_and_is_nobodys_fault(n):
    rig = warm()
    sequence = rig.submit(PREFIX, n=n)
    for attempt in list(rig.workers["d0"].attempts):
        rig.receive("d0", Failed(attempt, Cause.UNCACHED, ""))

    assert rig.routes == ["local_tail", "handoff"]
    assert len(rig.sent(Generate)[-1].message.forks) == n - 1
    assert [moved.cause for moved in rig.seen(Replanned)] == ["uncached"] * n
    assert not rig.seen(Incident) and not sequence.failed_handoffs and not sequence.deaths


def test_a_sequence_that_fails_over_is_looked_up_with_its_output():
    rig = Rig(local_prefill_tokens=PAGE)
    sequence, output = rig.submit(PREFIX), text(3 * PAGE + 1, 1)
    rig.receive("d0", Tokens([sequence.current] * len(output), list(range(len(output))), output))
    rig.join("d1")
    rig.cache("d1", PREFIX + output)
    rig.pong("d0", state="sick")
    assert rig.routes == ["handoff", "local_tail"]


@pytest.mark.parametrize("decode", [1, 40])
def test_one_token_comes_from_decode_only_if_prefill_would_take_clearly_longer(decode):
    rig = warm(decode=decode)
    assert rig.where(rig.submit(PREFIX, max_tokens=1)) == (None, "d0")
    rig.cache("p0", PREFIX)
    assert rig.where(rig.submit(PREFIX, max_tokens=1)) == ("p0", None)
    assert rig.routes == ["local_tail", "prefill_only"]


@pytest.mark.parametrize(("order", "expected"), [(("p0", "d0"), 32), (("d0", "p0"), 48)])
def test_cached_tokens_come_with_the_first_token_that_is_accepted(order, expected):
    rig = Rig()
    sequence = rig.submit(PREFIX)
    for name in order:
        cached = {0: 32 if name == "p0" else 48}
        rig.receive(name, Tokens([sequence.current], [0], [7], cached=cached))
    assert sequence.cached_tokens == expected
