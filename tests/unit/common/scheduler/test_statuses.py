"""The two tables of transitions, and an engine that has no transfer."""

import pytest

from common.scheduler import sequence
from common.scheduler.sequence import Status
from common.wire.messages import Cause, Failed
from kvtransfer import handoff
from kvtransfer.handoff import Handoff, HandoffState
from tests.support.scheduler import SOURCE, Rig


@pytest.mark.parametrize(
    ("table", "starts"),
    [
        (sequence.TRANSITIONS, [Status.NEW, Status.FORK]),
        (handoff.TRANSITIONS, [HandoffState.UNCLAIMED]),
    ],
)
def test_every_state_is_in_its_table_and_can_be_reached(table, starts):
    reached = set(starts)
    for _ in table:
        reached = reached.union(*(table[state] for state in reached))
    assert reached == set(table) == set(type(starts[0]))


def test_a_sequence_cannot_decode_before_it_is_admitted():
    rig = Rig()
    rig.generate(1, 5, 2)
    requests = rig.scheduler.requests
    with pytest.raises(RuntimeError, match="from DECODE_QUEUE to DECODE"):
        requests.move(requests.sequences[1], Status.DECODE)


def test_a_hand_off_cannot_be_confirmed_before_it_is_released():
    with pytest.raises(RuntimeError, match="from LEASED to CONFIRMED"):
        Handoff(attempt=1, state=HandoffState.LEASED).move(HandoffState.CONFIRMED)


def test_an_engine_without_a_transfer_computes_prompts_and_refuses_to_pull():
    rig = Rig(transfer=False)
    rig.generate(1, 5, 2)
    rig.generate(2, 5, 2, SOURCE)
    rig.run()
    rig.engine.tick(1.0)
    assert rig.output(1) == [5, 6]
    assert [(failed.attempt, failed.cause) for failed in rig.seen(Failed)] == [(2, Cause.REJECTED)]
    with pytest.raises(ValueError, match="needs a transfer"):
        Rig("prefill", transfer=False)
