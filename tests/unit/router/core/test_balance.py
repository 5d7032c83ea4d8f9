"""The balancer against a fleet whose loads follow from the demand on each role."""

from itertools import count, pairwise
from random import Random
from types import SimpleNamespace

import pytest

from router.core.balance import PATIENCE, Balancer, bottleneck

PERIOD = 30
INSTANCES = count()


def worker(address, role, kind="same"):
    info = SimpleNamespace(role=role, instance=next(INSTANCES), started_as=None)
    return SimpleNamespace(address=address, info=info, kind=kind, matches=lambda o: o.kind == kind)


def run(prefill, decode, demand, seconds, kind="same"):
    """`demand(now)` is in workers' worth for each role. Returns the switches and when they came."""
    roles = ["prefill"] * prefill + ["decode"] * decode
    fleet = [worker(f"{n}", role, kind if n else "same") for n, role in enumerate(roles)]
    balancer, switches = Balancer(PERIOD), []
    for now in range(seconds):
        wanted = dict(zip(("prefill", "decode"), demand(now), strict=True))
        for each in fleet:
            peers = sum(other.info.role == each.info.role for other in fleet)
            each.load = min(1, wanted[each.info.role] / peers)
        if switch := balancer.review(fleet, now):
            fleet[fleet.index(switch.worker)] = worker(switch.worker.address, switch.role)
            switches.append((now, switch.role))
    return switches


def test_the_bottleneck_is_the_busier_role_if_it_is_saturated():
    assert bottleneck({"prefill": [1, 0.8], "decode": [0.86]}) == "prefill"
    assert bottleneck({"prefill": [], "decode": [0.9]}) == "decode"
    assert bottleneck({"prefill": [1, 0.2], "decode": [0.5]}) is bottleneck({}) is None


def test_workers_move_one_a_period_until_the_bottleneck_is_gone():
    assert run(1, 7, lambda now: (2.2, 1), 3000) == [(30, "prefill"), (61, "prefill")]


@pytest.mark.parametrize(
    ("prefill", "decode", "demand"),
    [
        pytest.param(3, 1, lambda now: (9, 0), id="the last of a role"),
        pytest.param(2, 2, lambda now: (9, 0.8), id="the donor would be short"),
        pytest.param(2, 4, lambda now: (9 if now % 30 else 0, 0), id="bursts"),
    ],
)
def test_nothing_moves(prefill, decode, demand):
    assert run(prefill, decode, demand, 1000) == []


def test_nothing_moves_while_a_release_is_rolled_out():
    assert run(1, 7, lambda now: (9, 0), 1000, kind="new") == []


@pytest.mark.parametrize("seed", range(10))
def test_it_never_flaps(seed):
    random = Random(seed)
    swings = [random.choice([(9, 0.2), (0.2, 9)]) for _ in range(100)]
    switches = run(3, 3, lambda now: swings[now // 50], 5000)
    turns = [b[0] - a[0] for a, b in pairwise(switches) if a[1] != b[1]]
    assert min(turns) > PATIENCE * PERIOD
