"""The default policy, among workers that report their pace."""

import pytest
from msgspec.structs import replace

from common.wire.messages import Cause, Failed, Generate, Pace, StoreChanges, StoreState, Tokens
from router.core.actions import Abort, AbortAll, Emit
from router.core.worker import LOAD_PONGS
from tests.unit.router.core.rig import Rig, keys, text

PACE = Pace(itl_target=0.04, token_seconds=2e-5, pair_seconds=1e-9)
SHORT, LONG = 300, 8000


def paced(prefill=1, decode=1, **settings):
    rig = Rig(prefill, decode, **settings)
    for name in rig.workers:
        tell(rig, name)
    return rig


def tell(rig, name, pong=None, **pace):
    rig.pong(name, pace=replace(PACE, **pace), **pong or {})


def send(rig, *lengths, **fields):
    """The routes of new prompts of these lengths."""
    before = len(rig.routes)
    for length in lengths:
        rig.submit(text(length, seed=len(rig.routes)), **fields)
    return rig.routes[before:]


def test_an_idle_fleet_hands_off_a_long_prompt_and_not_a_short_one():
    rig = paced()
    assert send(rig, SHORT, LONG) == ["local_prompt", "handoff"]
    assert [order.message.in_slack for order in rig.sent(Generate)] == [True, False]


def test_a_long_prompt_is_handed_off_even_if_decode_seems_faster():
    rig = paced()
    tell(rig, "d0", token_seconds=1e-6)
    assert send(rig, 100_000) == ["handoff"]


@pytest.mark.parametrize(
    "settings", [{"routing": "cache-aware"}, {"info": {"device": "one card"}}], ids=str
)
def test_the_pure_split(settings):
    assert set(send(paced(**settings), SHORT, *[LONG] * 8)) == {"handoff"}


def test_prompts_are_divided_by_each_workers_spare_time():
    rig = paced(decode=2)
    tell(rig, "d0", stream_seconds=0.02)
    tell(rig, "d1", stream_seconds=0.039)
    sequences = [rig.submit(text(LONG, seed)) for seed in range(30)]
    computed_by = [next(filter(None, rig.where(sequence))) for sequence in sequences]
    assert [computed_by.count(name) for name in rig.workers] == pytest.approx([20, 10, 0], abs=1)


def test_a_higher_ttft_target_waits_longer_for_a_hand_off():
    assert send(paced(), LONG, LONG) == ["handoff", "local_prompt"]
    assert send(paced(ttft_target=10), LONG, LONG) == ["handoff", "handoff"]


def test_other_routers_prompts_count_and_finished_chunks_do_not():
    rig = paced()
    tell(rig, "p0", foreign_tokens=100_000)
    assert send(rig, LONG) == ["local_prompt"]
    rig = paced()
    first = rig.submit(text(100_000, seed=9))
    tell(rig, "p0", computed={first.current: 99_900})
    assert send(rig, LONG) == ["handoff"]


def test_a_prompt_stays_where_much_of_it_is_cached():
    rig, prompt = paced(), text(LONG)
    rig.cache("d0", prompt[:6000])
    assert rig.where(rig.submit(prompt)) == (None, "d0")
    rig = paced()
    rig.cache("p0", prompt)
    rig.submit(text(4000, seed=1))
    assert rig.where(rig.submit(prompt)) == ("p0", "d0")


def test_workers_without_a_target_or_in_lockstep_take_no_whole_prompts():
    rig = paced()
    rig.pong("d0")
    assert set(send(rig, SHORT, LONG, LONG)) == {"handoff"}
    assert set(send(paced(info={"dp_rank": 1}), SHORT, LONG, LONG)) == {"handoff"}


def test_groups_in_lockstep_get_equal_shares_whatever_they_have_measured():
    rig = paced(prefill=2, info={"dp_rank": 1})
    tell(rig, "p0", token_seconds=10 * PACE.token_seconds)
    computed_by = [rig.where(rig.submit(text(LONG, seed)))[0] for seed in range(8)]
    assert computed_by.count("p0") == computed_by.count("p1") == 4


@pytest.mark.parametrize(
    ("pong", "pace"),
    [
        ({"requests_active": 32}, {}),
        ({"kv_tokens_used": 950_000}, {}),
        ({}, {"stream_seconds": 0.04}),
    ],
    ids=["rows", "pages", "time"],
)
def test_an_idle_prefill_worker_decodes_only_while_decode_is_full(pong, pace):
    rig = paced()
    tell(rig, "d0", pong, **pace)
    assert rig.where(rig.submit(text(1000))) == (None, "p0")
    assert rig.routes == ["prefill_decodes"]
    tell(rig, "d0")
    assert send(rig, 1000) == ["handoff"]


def test_a_busy_prefill_worker_takes_no_streams_and_an_idle_one_keeps_room_for_hand_offs():
    rig = paced()
    tell(rig, "d0", stream_seconds=0.04)
    for _ in range(LOAD_PONGS):
        tell(rig, "p0", {"load": 1.0})
    assert send(rig, 1000) == ["handoff"]
    rig = paced()
    tell(rig, "d0", stream_seconds=0.04)
    assert send(rig, *[10] * 30) == ["prefill_decodes"] * 24 + ["handoff"] * 6


def test_a_pipeline_takes_no_stream_and_one_that_was_handed_back_does_not_return():
    rig = paced()
    tell(rig, "d0", stream_seconds=0.04)
    rig.receive("p0", Failed(rig.submit(text(100)).current, Cause.PREEMPTED, ""))
    assert rig.routes == ["prefill_decodes", "handoff"]
    tell(rig, "p0", pipelined=True)
    assert send(rig, 100) == ["handoff"]


def test_requests_that_wait_in_the_router_go_to_an_idle_prefill_worker():
    rig = Rig(prefill=0)
    rig.join("p0", max_running_requests=256)
    for sequence in [rig.submit(text(100, seed)) for seed in range(40)][:32]:
        rig.receive("p0", Tokens([sequence.current], [0], [7]))
    assert len(rig.core.queue) == 8
    tell(rig, "p0")
    rig.wait(0.1)
    assert rig.routes[32:] == ["prefill_decodes"] * 8


@pytest.mark.parametrize("routing", ["adaptive", "cache-aware"])
def test_a_worker_that_can_load_the_prefix_from_the_store_is_preferred(routing):
    rig, prompt = paced(prefill=2, routing=routing), text(LONG)
    store = StoreState(space="s", cost=0.1, pages=10_000)
    tell(rig, "p1", {"store": store})
    rig.receive("p1", StoreChanges(store, held=keys(prompt), missing=[]))
    rig.cache("p0", prompt[:4000])
    assert rig.where(rig.submit(prompt))[0] == "p1"


def tokens_out(rig):
    return [emit.token for emit in rig.seen(Emit)]


@pytest.mark.parametrize("then", ["second token", "target", "end", "cancel"])
def test_with_a_ttft_target_the_first_token_waits(then):
    rig = paced(ttft_target=1.0)
    sequence = rig.submit(text(LONG))
    attempt = sequence.current
    rig.receive("p0", Tokens([attempt], [0], [7]))
    rig.receive("d0", Tokens([attempt], [0], [7]))
    rig.wait(0.5)
    assert tokens_out(rig) == []
    if then == "second token":
        rig.receive("d0", Tokens([attempt], [1], [8]))
    elif then == "end":
        rig.receive("d0", Tokens([attempt], [0], [7], {0: "length"}))
    elif then == "cancel":
        rig.cancel(sequence)
    rig.wait(0.4)
    expected = {"second token": [7, 8], "target": [7], "end": [7, None], "cancel": []}
    assert tokens_out(rig) == expected[then]


@pytest.mark.parametrize("then", ["refusal", "pause", "failover"])
def test_a_held_token_comes_before_whatever_follows(then):
    rig = paced(decode=2, ttft_target=1.0)
    sequence = rig.submit(text(LONG))
    rig.receive("p0", Tokens([sequence.current], [0], [7]))
    decode = rig.where(sequence)[1]
    if then == "refusal":
        rig.receive(decode, Failed(sequence.current, Cause.REJECTED, ""))
    elif then == "pause":
        rig.pong(decode, "paused", aborts=True)
    else:
        rig.core.disconnected(decode)
        rig.act()
        rig.receive(rig.where(sequence)[1], Tokens([sequence.current], [1], [8]))
    first, second = rig.seen(Emit | Abort | AbortAll)
    assert first.token == 7
    assert type(second) is {"refusal": Abort, "pause": AbortAll, "failover": Emit}[then]


def test_without_one_it_does_not():
    rig = paced()
    rig.receive("p0", Tokens([rig.submit(text(LONG)).current], [0], [7]))
    assert tokens_out(rig) == [7]
