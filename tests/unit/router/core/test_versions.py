"""What the router's core does while workers change their weights."""

import pytest
from msgspec.structs import replace

from common.wire.info import LastUpdate
from common.wire.messages import Cause, Failed, Ping, Sampling, Tokens
from common.wire.updates import Staged
from router.core.actions import Abort, Incident
from router.core.sequence import ModelKey, RoutedSequence
from router.core.versions import MOST_REPLACED, Versions
from router.weight_update.rollout import RolloutOptions, StagedWorker, plan_rollout
from tests.unit.router.core.rig import Rig, text

SERIAL = 7
TEXT = {"text_digest": "same"}
UPDATE = LastUpdate(SERIAL, "m", "1")


def close(rig, *names):
    for name in names:
        rig.pong(name, update=SERIAL, closing=True)


def let_go(rig):
    rig.wait(0.1)
    return {send.address for send in rig.sent(Ping) if send.message.lets_go == SERIAL}


def rejoin(rig, name):
    rig.core.disconnected(name)
    rig.join(name, version="1", last_update=UPDATE, **TEXT)


@pytest.mark.parametrize("decoders", [2, 12])
def test_a_stream_fails_over_to_a_closing_worker_and_never_to_new_weights(decoders):
    rig = Rig(1, decoders, TEXT)
    old, streams = list(rig.workers), [rig.start(rig.submit(text(40, n))) for n in range(decoders)]
    close(rig, *old)
    rig.join("d99", version="1", last_update=UPDATE, **TEXT)
    fresh, lost = rig.submit(text(40, 99)), rig.where(streams[0])[1]
    rig.core.disconnected(lost)
    rig.wait(0.1)
    assert rig.where(streams[0])[1] in set(old) - {lost}
    assert (rig.where(fresh), fresh.model.version) == ((None, "d99"), "1")
    assert let_go(rig) == {"p0"}
    rejoin(rig, "p0")
    rig.join("d98", page_size=32, version="1", last_update=UPDATE, **TEXT)
    assert rig.core.fleet.snapshot.unpaired and not rig.core.fleet.concerns()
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
    first, second = batch = [RoutedSequence(ModelKey("m", "m"), [n], 9, Sampling()) for n in (1, 2)]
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
    batch = [RoutedSequence(ModelKey("m", "m"), [n], 9, Sampling()) for n in (1, 2)]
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
    rig.join("d1", version="1", last_update=LastUpdate(SERIAL - 1, "m", "1"), **TEXT)
    for name in list(rig.workers):
        rig.pong(name, update=SERIAL)
    rig.join("d2", version="2", last_update=LastUpdate(SERIAL, "m", "2"), **TEXT)
    assert [worker.address for worker in rig.core.fleet.serving("decode")] == ["d1", "d2"]


def idle(rig, seconds):
    for _ in range(int(seconds)):
        rig.wait(1)
        for name, worker in list(rig.workers.items()):
            rig.pong(name, worker.state)


def info_of(checkpoint, version="0", role="decode", dtype="", **fields):
    info = Rig(0, 1).workers["d0"].info
    changes = {"checkpoint": checkpoint, "weight_version": version, "dtype": dtype}
    return replace(info, role=role, compatibility=replace(info.compatibility, **changes), **fields)


def updated(source="", **staged):
    """Versions after a worker has gone from the checkpoint `a` to `b`, and what it then says."""
    versions, before = Versions(), info_of("a", origins=("a", "flags"))
    versions.note(before)
    workers = {"d0": StagedWorker(before, Staged("b", bool(source), **staged))}
    rollout = plan_rollout(workers, versions, RolloutOptions(source=source), SERIAL)
    versions.note(after := info_of("b", origins=before.origins, last_update=rollout.update))
    return versions, after


def test_old_weights_never_take_over_and_the_reason_is_given():
    rig = Rig(0, 0, worker_wait=1)
    rig.core.join("d0", updated()[1])
    rig.core.disconnected("d0")
    rig.core.join("d0", info_of("a"))
    rig.pong("d0")
    sequence = rig.submit(text(40))
    idle(rig, 100)
    assert not rig.core.fleet.updating and "did not come from disk" in rig.core.fleet.not_ready()
    [abort] = rig.seen(Abort)
    assert abort.sequence is sequence and "did not come from disk" in abort.detail
    assert [i.kind for i in rig.seen(Incident)].count("update_lost") == 1


@pytest.mark.parametrize(
    ("checkpoint", "version", "flags", "outdated", "remedy"),
    [
        ("a", "0", "flags", True, "tell"),
        ("a", "new", "other flags", True, "tell"),
        ("overwritten", "0", "flags", True, "tell"),
        ("b", "other", "other flags", True, "rename"),
        ("b", "0", "other flags", False, "tell"),
        ("rolled out", "0", "other flags", False, None),
    ],
)
def test_a_restart_is_told_from_a_rollout(checkpoint, version, flags, outdated, remedy):
    versions, info = Versions(), info_of(checkpoint, version, origins=(checkpoint, flags))
    versions.note(updated("folder")[1])  # As a router that has just started.
    assert (versions.is_outdated(info), versions.remedy(info)) == (outdated, remedy)
    if remedy == "tell":
        told = replace(info, last_update=versions.latest["m"])
        assert versions.remedy(told) == ("load" if outdated else None)


def test_the_first_checkpoint_is_remembered_through_any_number_of_updates():
    versions, info = updated("folder")
    for serial in range(SERIAL + 1, SERIAL + 2 * MOST_REPLACED):
        workers = {"d0": StagedWorker(info, Staged(str(serial), whole=True))}
        update = plan_rollout(workers, versions, RolloutOptions(), serial).update
        info = replace(info, compatibility=replace(info.compatibility, checkpoint=str(serial)))
        versions.note(info := replace(info, last_update=update))
    assert len(update.replaces) == MOST_REPLACED and versions.is_outdated(info_of("a"))


@pytest.mark.parametrize(
    ("staged", "serves"),
    [
        (Staged("c", False, "other tensors", fresh=True), False),
        (Staged("c", False, "the norm", fresh=False), False),
        (Staged("c", False, "the norm", fresh=True), True),
        (Staged("c", True), True),
    ],
)
def test_a_worker_with_a_part_of_an_update_never_serves(staged, serves):
    versions, _ = updated(extent="the norm")
    rollout = plan_rollout(
        {"d0": StagedWorker(info_of("a"), staged)}, versions, RolloutOptions("2"), SERIAL + 1
    )
    [commits] = rollout.commits
    commit = commits["d0"]
    versions.note(info := info_of("c", commit.weight_version, last_update=commit.update))
    assert versions.is_outdated(info) != serves and bool(rollout.trials) == serves


def test_weights_are_tried_once_for_each_type_where_that_costs_least():
    infos = {
        "decode": info_of("a"),
        "sick": info_of("a", role="prefill", state="sick"),
        "prefill": info_of("a", role="prefill"),
        "half": info_of("a", dtype="float16"),
    }
    workers = {name: StagedWorker(info, Staged("b", whole=True)) for name, info in infos.items()}
    assert plan_rollout(workers, Versions(), RolloutOptions(), SERIAL).trials == ["prefill", "half"]


def test_workers_that_see_different_files_are_not_updated():
    workers = {name: StagedWorker(info_of("a"), Staged(name, whole=True)) for name in "bc"}
    with pytest.raises(ValueError, match="different files"):
        plan_rollout(workers, Versions(), RolloutOptions(), SERIAL)
