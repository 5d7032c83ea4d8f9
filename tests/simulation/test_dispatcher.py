"""The router's core alone, given chosen messages."""

from random import Random

import pytest
from msgspec.structs import replace

from baton.sim import cluster
from common.wire.messages import Cause, Failed, Generate, Logprobs, Pong, Sampling, Tokens
from router.core.actions import Abort, Emit, Incident, Replanned, Send
from router.core.dispatcher import Dispatcher, DispatchSettings
from router.core.health import SLOW_WINDOWS, WINDOW_SECONDS, Pace
from router.core.sequence import ModelKey, RoutedSequence
from tests.simulation.model import VOCABULARY
from tests.simulation.scenario import WorkerSpec
from tests.simulation.worker import parts_of

STOP = 9


def describe(name, spec, instance):
    return cluster.describe(name, spec.role, instance, parts_of(spec))


class Rig:
    """A router with workers `p:1` and `d:1`, and one sequence that has been sent to both."""

    def __init__(self):
        self.core = Dispatcher(DispatchSettings(), Random(0), 0.0)
        for instance, (name, role) in enumerate([("p:1", "prefill"), ("d:1", "decode")]):
            self.core.join(name, describe(name, WorkerSpec(role), instance))
            self.core.receive(name, Pong(instance, "ready", []))
        self.sequence = RoutedSequence(
            ModelKey("hash", "hash"), [1], 8, Sampling(stop_token_ids=(STOP,))
        )
        self.core.submit(self.sequence)
        self.actions = []
        self._act()

    def receive(self, name, message):
        self.core.receive(name, message)
        self._act()

    def token(self, name, position, token, finish=None):
        finished = {0: finish} if finish else {}
        self.receive(name, Tokens([self.attempt], [position], [token], finished))

    def seen(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    @property
    def stream(self):
        return [(emit.token, emit.finish) for emit in self.seen(Emit)]

    def _act(self):
        self.actions += self.core.take_actions()
        orders = [send.message for send in self.seen(Send) if isinstance(send.message, Generate)]
        self.attempt = orders[-1].job.attempt


@pytest.fixture
def rig():
    return Rig()


def test_the_decode_workers_repeat_of_the_first_token_can_end_the_sequence(rig):
    rig.token("p:1", 0, 5)
    rig.token("d:1", 0, 5, "length")
    assert rig.stream == [(5, None), (None, "length")]
    assert not any(worker.attempts for worker in rig.core.fleet.workers.values())


@pytest.mark.parametrize("order", [("p:1", "d:1"), ("d:1", "p:1"), ("d:1",)])
def test_the_first_token_is_sent_once_whichever_copy_comes(rig, order):
    for name in order:
        rig.token(name, 0, 5)
    rig.token("d:1", 1, 6)
    assert rig.stream == [(5, None), (6, None)]


@pytest.mark.parametrize("order", [("p:1", "d:1"), ("d:1", "p:1")])
def test_a_stop_token_that_comes_first_ends_the_sequence_once(rig, order):
    for name in order:
        rig.token(name, 0, STOP, "stop")
    assert rig.stream == [(STOP, "stop")]


def test_a_prefill_worker_that_hands_off_cannot_end_the_sequence(rig):
    rig.token("p:1", 0, 5, "length")
    assert rig.stream == [(5, None)]


@pytest.mark.parametrize(("position", "cause"), [(0, "diverged"), (2, "gap")])
def test_a_token_out_of_line_starts_a_new_attempt_and_silences_the_old(rig, position, cause):
    rig.token("p:1", 0, 5)
    old = rig.attempt
    rig.token("d:1", position, 6)
    rig.receive("d:1", Tokens([old], [1], [7]))
    assert [moved.cause for moved in rig.seen(Replanned)] == [cause]
    assert rig.stream == [(5, None)]


@pytest.mark.parametrize(("dies", "cause"), [(True, "worker_lost"), (False, "transfer")])
def test_a_failed_transfer_does_not_hide_that_the_prompt_killed_prefill(rig, dies, cause):
    rig.receive("d:1", Failed(rig.attempt, Cause.TRANSFER, "cannot read"))
    rig.receive("p:1", Pong(0, "ready", [rig.attempt]))  # It may have been sent before a death.
    assert not rig.seen(Replanned)

    if dies:
        rig.core.disconnected("p:1")
    rig.receive("p:1", Pong(0, "ready", []))

    assert [moved.cause for moved in rig.seen(Replanned)] == [cause]
    assert rig.sequence.deaths == dies


def test_a_rejected_request_counts_against_no_worker(rig):
    rig.receive("d:1", Failed(rig.attempt, Cause.REJECTED, "too long"))
    assert [(abort.reason, abort.detail) for abort in rig.seen(Abort)] == [("rejected", "too long")]
    assert not rig.seen(Incident)
    assert all(worker.ready and not worker.attempts for worker in rig.core.fleet.workers.values())


@pytest.mark.parametrize(
    "columns",
    [
        ([0, 1], [5]),
        ([0], [VOCABULARY]),
        ([0], [5], {}, {0: Logprobs(0.0, [VOCABULARY], [0.0])}),
    ],
)
def test_malformed_tokens_are_reported_and_never_sent_on(rig, columns):
    rig.receive("d:1", Tokens([rig.attempt], *columns))
    assert [incident.kind for incident in rig.seen(Incident)] == ["malformed_message"]
    assert rig.stream == []


def test_a_router_that_was_frozen_blames_no_worker_for_the_silence(rig):
    rig.core.tick(600.0)
    assert len(rig.core.fleet.workers) == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [({"page_size": 8}, "page_size is 8 and 4"), ({}, "--served-model-name is 'other' and 'hash'")],
)
def test_a_worker_with_no_partner_is_named_and_given_nothing(rig, change, named):
    info = describe("p:2", WorkerSpec("prefill", **change), 2)
    rig.core.join("p:2", info if change else replace(info, served_model_name="other"))
    rig.receive("p:2", Pong(2, "ready", []))
    rig.core.submit(RoutedSequence(rig.sequence.model, [1], 1, Sampling()))
    rig.core.take_actions()

    [concern] = rig.core.fleet.concerns()
    assert named in concern
    assert rig.core.fleet.snapshot.unpaired == {"p:2": concern}
    assert not rig.core.fleet.workers["p:2"].attempts


@pytest.mark.parametrize(("context", "slow"), [(100, True), (4000, False)])
def test_long_steps_are_no_fault_where_the_context_is_as_long(context, slow):
    def verdicts(steps, context, peers):
        for window in range(SLOW_WINDOWS + 1):
            count, now = window * steps, window * WINDOW_SECONDS
            if pace.measure(Pong(0, "ready", [], 0, 0, count, count, now, count * context), now):
                yield pace.stays_behind(peers)

    pace = Pace()
    assert not any(list(verdicts(500, 100, [])))
    peer, pace = pace.rates, Pace()
    assert any(verdicts(25, context, [peer])) == slow


@pytest.mark.parametrize(
    ("new_text", "output", "moves"),
    [("same", [], True), ("same", [5], False), ("other", [], False)],
)
def test_an_unstarted_request_follows_a_roll_to_weights_that_read_it_alike(new_text, output, moves):
    def join(name, instance, checkpoint, text):
        info = describe(name, WorkerSpec("decode"), instance)
        weights = replace(info.compatibility, checkpoint=checkpoint)
        core.join(name, replace(info, compatibility=weights, text_digest=text))
        core.receive(name, Pong(instance, "ready", []))

    core = Dispatcher(DispatchSettings(), Random(0), 0.0)
    join("old:1", 1, "hash", "same")
    core.submit(RoutedSequence(ModelKey("hash", "hash"), [1], 8, Sampling(), output))
    core.take_actions()
    join("new:1", 2, "new", new_text)
    core.disconnected("old:1")
    core.take_actions()
    core.tick(1.0)

    sends = [action for action in core.take_actions() if isinstance(action, Send)]
    assert [s.address for s in sends if isinstance(s.message, Generate)] == ["new:1"] * moves
