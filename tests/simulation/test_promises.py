"""Chosen faults in the simulated cluster, for the promises that name a time or a count."""

from dataclasses import replace

import pytest

from common.wire.messages import Claim, Confirm, Generate, Offer, Prefill, Tokens
from router.core.fleet import SLOW_WORKER_SECONDS
from tests.simulation.cluster import Cluster
from tests.simulation.model import Violation
from tests.simulation.scenario import Poison, RequestSpec, Scenario, WorkerSpec

P, D = WorkerSpec("prefill", pages=100), WorkerSpec("decode", pages=100)
PROMPT = list(range(1, 11))


def start(*workers, **settings):
    cluster = Cluster(Scenario(list(workers), **settings))
    cluster.timeline.run_for(0.5)
    return cluster


def ask(cluster, tokens=8, count=1, **settings):
    spec = RequestSpec(PROMPT, tokens, **{"at": 0.0} | settings)
    return [cluster.request(spec) for _ in range(count)]


def busiest(cluster, role):
    workers = [worker for worker in cluster.workers.values() if worker.spec.role == role]
    return max(workers, key=lambda worker: len(worker.scheduler.requests.sequences))


def spy(cluster, lose=lambda message: False):
    """Records what is sent from now on, each as the arguments of `Network.send`."""
    sent, send = [], cluster.network.send

    def record(*arguments):
        sent.append(arguments)
        if not lose(arguments[-1]):
            send(*arguments)

    cluster.network.send = record
    return sent


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(("fault", "seconds"), [("crash", 1), ("freeze", 5), ("vanish", 5)])
def test_a_lost_worker_is_noticed_in_time_and_its_request_goes_on(role, fault, seconds):
    cluster = start(*[replace(spec, step_seconds=0.1) for spec in (P, P, D, D)], restart_seconds=60)
    [client] = ask(cluster, tokens=100)
    cluster.timeline.run_for(0.03 if role == "prefill" else 1)
    worker = busiest(cluster, role)
    getattr(cluster.faults, fault)(worker, 30)
    cluster.timeline.run_for(seconds)
    assert worker.name not in cluster.routers[0].core.fleet.workers
    assert cluster.count("retries") >= 1
    seen = len(client.tokens)
    cluster.timeline.run_for(0.5)
    assert len(client.tokens) > seen
    assert cluster.finish()["requests: length"] == 1


def test_a_long_forward_pass_is_not_taken_for_a_fault():
    cluster = start(*[replace(spec, step_seconds=30, step_timeout=60) for spec in (P, D)])
    ask(cluster, tokens=3)
    assert cluster.finish(calm=True)["requests: length"] == 1


@pytest.mark.parametrize("narrow", ["prefill", "decode"])
def test_a_request_queued_on_a_live_peer_never_times_out(narrow):
    slow = {"max_rows": 1, "step_seconds": 3.0 if narrow == "prefill" else 0.5}
    cluster = start(*[replace(s, **slow) if s.role == narrow else s for s in (P, D)], routers=2)
    ask(cluster, count=40)
    ask(cluster, count=10, router=1)
    assert cluster.finish(calm=True)["requests: length"] == 50
    assert cluster.timeline.now > 2 * cluster.policy.worker_wait


def test_workers_drop_the_requests_of_a_router_that_died():
    cluster = start(P, replace(D, step_seconds=0.1, max_rows=2))
    ask(cluster, tokens=300, count=6)
    cluster.timeline.run_for(1)
    assert not any(worker.clean for worker in cluster.workers.values())
    cluster.restart_router(0)
    cluster.timeline.run_for(5)
    assert all(worker.clean for worker in cluster.workers.values())


@pytest.mark.parametrize("effect", ["crash", "nan", "hang"])
@pytest.mark.parametrize("phase", ["prompt", "decode"])
def test_a_poison_request_alone_is_given_up_at_the_cap(phase, effect):
    cluster = start(P, P, D, D)
    ask(cluster, tokens=50, poison=Poison(phase, effect))
    tally = cluster.finish()
    assert tally["requests: poison"] == 1
    assert tally["workers poisoned"] == cluster.policy.max_worker_deaths


@pytest.mark.parametrize("routers", [1, 4])
@pytest.mark.parametrize("phase", ["prompt", "decode"])
def test_requests_beside_a_poison_request_all_finish(phase, routers):
    cluster = start(*[replace(spec, max_rows=8) for spec in (P, D)], routers=routers)
    ask(cluster, tokens=50, poison=Poison(phase, "crash"))
    for number in range(1, 4):
        ask(cluster, tokens=50, router=number % routers)
    tally = cluster.finish()
    assert (tally["requests: poison"], tally["requests: length"]) == (1, 3)
    assert tally["workers poisoned"] <= 5


def test_deaths_between_tokens_never_add_up_against_a_request():
    cluster = start(P, D, D, restart_seconds=0.05)
    ask(cluster, tokens=380)
    for _ in range(8):
        cluster.timeline.run_for(0.6)
        busiest(cluster, "decode").crash()
    tally = cluster.finish()
    assert tally["retries: worker_lost"] > cluster.policy.max_worker_deaths
    assert tally["requests: length"] == 1


@pytest.mark.parametrize(("fault", "seconds"), [("nan", 0.1), ("hang", D.step_timeout + 0.5)])
def test_a_sick_worker_leaves_and_its_streams_move(fault, seconds):
    cluster = start(P, D, D)
    ask(cluster, tokens=80, count=4)
    cluster.timeline.run_for(0.3)
    worker = busiest(cluster, "decode")
    getattr(cluster.faults, fault)(worker, 0)
    cluster.timeline.run_for(seconds)
    assert worker.lifecycle.state == "sick"
    assert worker.name not in [w.address for w in cluster.routers[0].core.fleet.serving("decode")]
    tally = cluster.finish()
    assert (tally["retries: sick"], tally["requests: length"]) == (2, 4)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_far_slower_than_its_peer_is_left_out_for_a_while(role):
    cluster = start(P, P, D, D)
    slow = busiest(cluster, role)
    slow.device.step_seconds *= 20
    for second in range(60):
        ask(cluster, count=4, at=second)
    fleet = cluster.routers[0].core.fleet
    assert cluster.timeline.run_until(lambda: len(fleet.serving(role)) == 1, 25)
    assert fleet.serving(role)[0].address != slow.name
    slow.device.step_seconds /= 20
    cluster.timeline.run_for(SLOW_WORKER_SECONDS + 1)
    assert len(fleet.serving(role)) == 2
    tally = cluster.finish()
    assert (tally["incidents: worker_slow"], tally["requests: length"]) == (1, 240)


@pytest.mark.parametrize(("grace", "handed_over"), [(10, False), (0.1, True)])
def test_a_draining_worker_finishes_or_hands_over_its_streams(grace, handed_over):
    cluster = start(P, D, D, restart_seconds=60)
    ask(cluster, tokens=100, count=2)
    cluster.timeline.run_for(0.3)
    worker = busiest(cluster, "decode")
    worker.drain(grace)
    ask(cluster, count=4, at=0.05)
    tally = cluster.finish()
    assert (tally["requests: length"], tally["workers drained"]) == (6, 1)
    assert cluster.count("retries") == tally["retries: draining"] == handed_over
    assert cluster.count("incidents") == 0


def test_a_decode_worker_that_cannot_read_ends_up_prefilling_for_itself():
    """With this many pairs, the first is no longer avoided by the time the last has failed."""
    cluster = start(*[P] * 8, D)
    busiest(cluster, "decode").transfers.stalled_until = 50
    [client] = ask(cluster, tokens=100)
    assert cluster.timeline.run_until(lambda: client.outcome, 15)
    assert cluster.finish()["attempts: decode_only"] == 1


def test_a_prefill_worker_that_died_during_a_read_is_paired_again_once_restarted():
    cluster = start(P, D, read_seconds=0.05)
    prefill, decode = cluster.workers.values()
    ask(cluster)
    assert cluster.timeline.run_until(lambda: decode.transfers.open, 1, every=0.001)
    prefill.crash(notice=0.3)
    cluster.timeline.run_for(2)
    assert cluster.tally["incidents: transfer_failed"] == 1
    ask(cluster)
    assert cluster.finish()["handoffs"] == 1


def test_a_request_waits_for_a_worker_as_long_as_stated():
    cluster = start(D, restart_seconds=1000)
    ask(cluster, tokens=100)
    cluster.timeline.run_for(0.1)
    busiest(cluster, "decode").crash()
    cluster.timeline.run_for(cluster.policy.worker_wait - 1)
    with pytest.raises(Violation, match="no worker that can serve"):
        cluster.timeline.run_for(2)


def test_a_repeated_order_does_not_reuse_the_confirmation_of_an_ended_lease():
    cluster = start(replace(P, pages=3), D)
    sent = spy(cluster, lose=lambda message: isinstance(message, Tokens) and message.positions[0])
    [client] = ask(cluster, tokens=3)
    cluster.timeline.run_for(0.2)
    del cluster.network.send
    repeats = [each for each in sent if isinstance(each[-1], Generate | Offer)]
    assert any(isinstance(each[-1], Confirm) for each in sent)
    cluster.request(RequestSpec(PROMPT[::-1], 1, at=0))  # It overwrites the prefill worker's pages.
    for each in repeats:
        cluster.timeline.run_for(0.1)
        cluster.network.send(*each)
    cluster.finish()
    assert len(client.tokens) == 3


def test_one_token_needs_no_decode_worker():
    cluster = start(P, D)
    sent = spy(cluster)
    ask(cluster, tokens=1)
    assert cluster.finish()["requests: length"] == 1
    assert [type(m) for *_, m in sent if isinstance(m, Prefill | Generate)] == [Prefill]


def test_a_prefill_worker_that_decode_cannot_reach_is_reported_and_avoided():
    cluster = start(P, D)
    spy(cluster, lose=lambda message: isinstance(message, Claim))
    [first] = ask(cluster)
    assert cluster.timeline.run_until(lambda: first.outcome, 6)
    [second] = ask(cluster)
    assert cluster.timeline.run_until(lambda: second.outcome, 1)
    assert cluster.finish()["incidents: transfer_failed"] == 1


def test_an_answer_that_fills_a_small_pool_goes_on_in_a_larger_one():
    cluster = start(P, replace(D, pages=5), D)
    clients = ask(cluster, tokens=50, count=4)
    assert cluster.finish(calm=True)["retries: outgrown"] == 2
    assert [len(client.tokens) for client in clients] == [50] * 4


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("workers", [(P, D), (D,)])
def test_choices_share_one_prefill_and_its_pages(workers, tokens):
    cluster = start(*[replace(spec, step_seconds=1) for spec in workers])
    [first] = ask(cluster, tokens=tokens, choices=4)
    decode = busiest(cluster, "decode")
    cluster.timeline.run_for(0.3)
    assert decode.memory.tokens_used == (3 + 3) * D.page_size  # The prompt, and a page a fork.

    assert cluster.finish(calm=True)["handoffs"] == len(workers) - 1
    stats = [worker.scheduler.stats() for worker in cluster.workers.values()]
    assert sum(each["prefill_tokens"] for each in stats) == len(PROMPT)
    assert len({choice.tokens[0] for choice in first.choices}) == 4


def test_more_choices_than_a_worker_runs_at_once_all_finish():
    cluster = start(P, replace(D, pages=8, max_rows=3))
    ask(cluster, choices=10)
    assert cluster.finish(calm=True)["requests: length"] == 10


@pytest.mark.parametrize("fault", ["crash", "fail_reads"])
def test_choices_whose_hand_off_fails_share_the_next_one(fault):
    cluster = start(*[replace(P, step_seconds=0.2)] * 2, replace(D, max_rows=16))
    ask(cluster, choices=12)
    cluster.timeline.run_for(0.05)
    if fault == "crash":
        busiest(cluster, "prefill").crash()
    else:
        busiest(cluster, "decode").transfers.failing_until = cluster.timeline.now + 0.28
    tally = cluster.finish()
    assert (tally["attempts: handoff"], tally["attempts: decode_only"]) == (2, 0)


def test_many_choices_do_not_wait_for_an_empty_worker():
    cluster = start(P, replace(D, pages=1000, max_rows=8))
    [long] = ask(cluster, tokens=3000)
    [many] = ask(cluster, choices=8, at=0.1)
    [short] = ask(cluster, at=3)
    assert cluster.timeline.run_until(lambda: short.outcome, 5)
    assert all(choice.outcome for choice in many.choices) and not long.outcome
