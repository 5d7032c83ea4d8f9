"""What the router's core does while workers change their weights."""

import pytest
from msgspec.structs import replace

from common.wire.messages import Cause, Failed, Ping, Sampling, Tokens
from common.wire.updates import BEHIND, Staged
from router.core.actions import Abort, Incident
from router.core.sequence import ModelKey, Sequence
from router.core.versions import LAPSE_SECONDS, Versions
from router.core.waves import Candidate, plan_waves
from tests.routing.rig import Rig, text

SERIAL = 7
TEXT = {"text_digest": "same"}


def close(rig, *names):
    for name in names:
        rig.pong(name, update=SERIAL, closing=True)


def let_go(rig):
    rig.wait(0.1)
    return {send.address for send in rig.sent(Ping) if send.message.lets_go == SERIAL}


def rejoin(rig, name):
    rig.core.disconnected(name)
    rig.join(name, version="1", update=SERIAL, **TEXT)


@pytest.mark.parametrize("decoders", [2, 12])
def test_a_stream_fails_over_to_a_closing_worker_and_never_to_new_weights(decoders):
    rig = Rig(1, decoders, TEXT)
    old, streams = list(rig.workers), [rig.start(rig.submit(text(40, n))) for n in range(decoders)]
    close(rig, *old)
    rig.join("d99", version="1", update=SERIAL, **TEXT)
    fresh, lost = rig.submit(text(40, 99)), rig.where(streams[0])[1]
    rig.core.disconnected(lost)
    rig.wait(0.1)
    assert rig.where(streams[0])[1] in set(old) - {lost}
    assert (rig.where(fresh), fresh.model.version) == ((None, "d99"), "1")
    assert let_go(rig) == {"p0"}
    rejoin(rig, "p0")
    rig.join("d98", page_size=32, version="1", update=SERIAL, **TEXT)
    assert rig.core.fleet.unpaired() and not rig.core.fleet.concerns()
    for stream in streams:
        rig.cancel(stream)
    assert let_go(rig) == set(old) - {lost}


def test_a_closing_decode_worker_stays_for_an_answer_that_only_prefill_holds():
    rig = Rig(1, 1, TEXT)
    sequence = rig.submit(text(40), max_tokens=1)
    close(rig, "p0", "d0")
    assert rig.where(sequence) == ("p0", None) and not let_go(rig)
    rig.receive("p0", Tokens([sequence.current], [0], [7], {0: "length"}))
    assert let_go(rig) == {"p0", "d0"}


def test_the_prompts_of_one_request_keep_one_version():
    rig = Rig(0, 1, TEXT)
    first, second = batch = [Sequence(ModelKey("m", "m"), [n], 9, Sampling()) for n in (1, 2)]
    for sequence in batch:
        sequence.batch = batch
        rig.core.submit(sequence)
    rig.act()
    rig.receive("d0", Tokens([first.current], [0], [7], {0: "stop"}))
    rig.receive("d0", Failed(second.current, Cause.DRAINING, ""))
    rejoin(rig, "d0")
    rig.wait(0.5)
    assert [(a.sequence, a.reason) for a in rig.seen(Abort)] == [(second, "weights_replaced")]


def test_an_abort_spares_an_answer_without_a_token():
    rig = Rig(0, 1, TEXT)
    batch = [Sequence(ModelKey("m", "m"), [n], 9, Sampling()) for n in (1, 2)]
    for sequence in batch:
        sequence.batch = batch
        rig.core.submit(sequence)
    rig.act()
    rig.pong("d0", "draining", update=SERIAL, closing=True)
    for sequence in batch:
        rig.receive("d0", Failed(sequence.current, Cause.DRAINING, ""))
        rig.wait(0.1)
    rejoin(rig, "d0")
    assert not rig.seen(Abort) and [rig.where(each) for each in batch] == [(None, "d0")] * 2


def test_a_queued_request_outwaits_worker_wait_during_an_update():
    rig = Rig(0, 1, TEXT, worker_wait=1)
    close(rig, "d0")
    sequence = rig.submit(text(40))
    for _ in range(20):
        rig.wait(0.5)
        close(rig, "d0")
    rejoin(rig, "d0")
    assert rig.where(sequence) == (None, "d0") and not rig.seen(Abort)


def test_old_weights_serve_only_while_they_wait_for_their_turn():
    rig = Rig(1, 2, TEXT)
    for name in list(rig.workers):
        rig.pong(name, update=SERIAL)
    rejoin(rig, "d0")
    assert rig.where(rig.submit(text(40))) == ("p0", "d1")
    for name in "p0", "d1":  # The router that led the update has died.
        rig.pong(name)
    sequence = rig.submit(text(40, 1))
    rig.wait(0.5)
    assert rig.where(sequence) == (None, "d0")


def test_an_outdated_worker_does_not_serve_while_the_others_are_renamed():
    rig = Rig(0, 1, TEXT)
    rig.join("d1", version="1", update=SERIAL - 1, **TEXT)
    for name in list(rig.workers):
        rig.pong(name, update=SERIAL)
    rig.join("d2", version="2", update=SERIAL, **TEXT)
    assert [worker.address for worker in rig.core.fleet.serving("decode")] == ["d1", "d2"]


def idle(rig, seconds):
    for _ in range(int(seconds)):
        rig.wait(1)
        for name, worker in list(rig.workers.items()):
            rig.pong(name, worker.state)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_rollout_takes_over_when_the_last_updated_decode_worker_drains(order):
    rig, updated = Rig(0, 0, worker_wait=1), {"version": "1", "update": SERIAL}
    for name, weights in order([("d0", {"version": "new"}), ("d1", updated), ("p0", updated)]):
        rig.join(name, **weights, **TEXT)
    idle(rig, 2 * LAPSE_SECONDS)
    assert rig.workers["d0"].outdated

    rig.pong("d1", "draining")
    sequence = rig.submit(text(40), version="1")
    idle(rig, LAPSE_SECONDS - 1)
    assert not sequence.current and rig.core.fleet.updating
    idle(rig, 3)
    assert (rig.where(sequence), sequence.model.version) == ((None, "d0"), "new")
    assert [incident.kind for incident in rig.seen(Incident)] == ["update_lost"]

    rig.pong("d1")
    assert rig.workers["d0"].outdated


def test_an_update_that_no_worker_has_is_forgotten():
    rig = Rig(0, 1, TEXT)
    rejoin(rig, "d0")
    rig.core.disconnected("d0")
    rig.join("d0", **TEXT)
    idle(rig, LAPSE_SECONDS + 2)
    assert not rig.core.fleet.not_ready() and not rig.core.fleet.updating
    info = rig.workers["d0"].info
    workers = {"d0": Candidate(info, Staged("m", whole=False, unchanged=True))}
    assert plan_waves(workers, rig.core.fleet.versions, "2", SERIAL, False).target.version == "2"


def test_a_worker_with_a_part_of_an_update_never_serves():
    rig = Rig(0, 1, TEXT | {"update": BEHIND})
    idle(rig, 2 * LAPSE_SECONDS)
    assert "repeat that update" in rig.core.fleet.not_ready()
    for whole in False, True:
        workers = {"d0": Candidate(rig.workers["d0"].info, Staged("n", whole))}
        [wave] = plan_waves(workers, rig.core.fleet.versions, "2", SERIAL, False).commits
        assert wave["d0"].update == (SERIAL if whole else BEHIND)


def info_of(checkpoint):
    info = Rig(0, 1).workers["d0"].info
    return replace(info, compatibility=replace(info.compatibility, checkpoint=checkpoint))


def test_other_files_with_the_same_fingerprint_get_another_checkpoint():
    def target(**staged):
        workers = {"d0": Candidate(info_of("a"), Staged("a", whole=True, **staged))}
        return plan_waves(workers, Versions(), None, SERIAL, abort=False).target.checkpoint

    assert target(unchanged=True) == "a" != target()


def test_workers_that_see_different_files_are_not_updated():
    workers = {name: Candidate(info_of("a"), Staged(name, whole=True)) for name in "bc"}
    with pytest.raises(ValueError, match="different files"):
        plan_waves(workers, Versions(), None, SERIAL, abort=False)
