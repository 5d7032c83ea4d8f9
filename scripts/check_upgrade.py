"""Rolls a fleet from an earlier release to this checkout, under streams, as Kubernetes might.

    mkdir earlier && git archive REVISION | tar -x -C earlier
    python -m scripts.check_upgrade earlier [ORDER...]

Each order takes about a minute, with a tiny model on loopback. The script plays the Deployments'
controller and the Service, with the chart's default times divided by five. It exits with 1 if a
token is wrong, or if requests fail where docs/kubernetes.md says that none does, or the reverse.
"""

import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from tests.chaos.judge import shortfall
from tests.chaos.streams import Answer, ask, make_requests
from tests.support.cluster import Cluster, Node
from tests.support.models import tiny_model
from tests.support.reference import TIE

MIN_READY_SECONDS, PRE_STOP_SECONDS, PROBE_SECONDS = 9, 1, 1
WORKER_WAIT_SECONDS, PREFILL_WAIT_SECONDS = 12, 6
ROLES = ("router", "prefill", "decode")
CLIENTS = 4


@dataclass(frozen=True)
class Order:
    after: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """A role's rollout begins only when those of these roles have ended."""
    decodes: int = 2
    surge: bool = False
    """Whether a new decode worker starts before an old one stops."""
    drain_seconds: int = 24
    rollback: bool = False
    fails: bool = False
    """Whether the manual says that requests fail."""


ORDERS = {
    "together": Order(),
    "prefill-first": Order({"decode": ("prefill",)}),
    "decode-first": Order({"prefill": ("decode",)}),
    "rollback": Order(rollback=True),
    "one-decode-with-surge": Order(decodes=1, surge=True),
    "one-decode": Order(decodes=1, fails=True),
    "routers-last": Order({"router": ("prefill", "decode")}, fails=True),
    "no-drain": Order(drain_seconds=0, fails=True),
}


class Rollout:
    """Every router is given every worker's address, as a headless Service would list them all."""

    def __init__(self, cluster: Cluster, earlier: Path, order: Order) -> None:
        self._order, drain = order, {"drain_timeout": order.drain_seconds}
        waits = {"worker_wait": WORKER_WAIT_SECONDS, "prefill_wait": PREFILL_WAIT_SECONDS}
        self.old, self.new = fleets = [
            {
                "prefill": [cluster.add_prefill(**drain)],
                "decode": [cluster.add_decode(**drain) for _ in range(order.decodes)],
            }
            for _ in range(2)
        ]
        for fleet in fleets:
            fleet["router"] = [cluster.add_router(**drain, **waits) for _ in range(2)]
        for nodes in (self.new if order.rollback else self.old).values():
            for node in nodes:
                node.launcher = ["env", f"--chdir={earlier}", f"PYTHONPATH={earlier}"]
        self._ended = {role: threading.Event() for role in ROLES}
        self._ready_at: dict[Node, float] = {}
        self._stopping: set[Node] = set()

    def start(self) -> None:
        for node in [node.start() for role in ROLES for node in self.old[role]]:
            node.wait_ready()
        self.probe_routers()

    def probe_routers(self) -> None:
        for router in self.old["router"] + self.new["router"]:
            if router.alive and router.status("/ready") == 200:
                self._ready_at[router] = time.monotonic()

    def endpoints(self) -> list[Node]:
        """A router leaves the Service when told to stop, or after failing its probes for long."""
        since = time.monotonic() - WORKER_WAIT_SECONDS
        ready = [router for router, at in self._ready_at.copy().items() if at > since]
        return [router for router in ready if router not in self._stopping]

    def roll(self, role: str) -> None:
        for other in self._order.after.get(role, ()):
            self._ended[other].wait()
        try:
            self._roll_routers() if role == "router" else self._roll_workers(role)
        finally:
            self._ended[role].set()

    def _roll_routers(self) -> None:
        for new in [router.start() for router in self.new["router"]]:
            new.wait_ready()
        time.sleep(2 * PROBE_SECONDS)
        self._stopping.update(self.old["router"])
        time.sleep(PRE_STOP_SECONDS)
        _stop(*self.old["router"])

    def _roll_workers(self, role: str) -> None:
        surge = self._order.surge and role == "decode"
        for old, new in zip(self.old[role], self.new[role], strict=True):
            if not surge:
                _stop(old)
            new.start().wait_ready()
            time.sleep(MIN_READY_SECONDS)
            if surge:
                _stop(old)


def _stop(*nodes: Node) -> None:
    for node in nodes:
        node.drain()
    for node in nodes:
        assert node.wait_for_exit() == 0, f"{node.name} did not drain: {node.log[-5:]}"


def _protocol(fleet: dict[str, list[Node]]) -> int:
    return fleet["decode"][0].get("/info")["compatibility"]["protocol"]


def stream_through(rollout: Rollout, cluster: Cluster) -> list[Answer]:
    """Every answer from the start of the rollout until a little after its end."""
    requests = make_requests(cluster.reference, 12, 300, 200, random.Random(0))
    answers, done = [], threading.Event()

    def client() -> None:
        while not done.wait(0.05):
            request, routers = random.choice(requests), rollout.endpoints()
            if routers:
                answers.append(ask(random.choice(routers).address, request))
            else:
                answers.append(Answer(request, error="the Service has no ready router"))
                done.wait(PROBE_SECONDS)

    def probe() -> None:
        while not done.wait(PROBE_SECONDS):
            rollout.probe_routers()

    with ThreadPoolExecutor(CLIENTS + 1 + len(ROLES)) as pool:
        background = [pool.submit(task) for task in [probe, *[client] * CLIENTS]]
        try:
            list(pool.map(rollout.roll, ROLES))
            time.sleep(3)
        finally:
            done.set()
        for task in background:
            task.result()
    return answers


def check(earlier: Path, name: str) -> bool:
    order = ORDERS[name]
    with open(os.devnull, "w") as null, redirect_stdout(null), Cluster(tiny_model()) as cluster:
        rollout = Rollout(cluster, earlier, order)
        rollout.start()
        before = _protocol(rollout.old)
        answers = stream_through(rollout, cluster)
        after = _protocol(rollout.new)
        handoffs = cluster.total("decode", "handoffs")
        crashes = [node.name for node in cluster.nodes if any("Traceback" in x for x in node.log)]
    judge = cache(partial(shortfall, cluster.reference))
    wrong = sum(judge(a.request, tuple(a.tokens)) > TIE for a in answers if not a.error)
    errors = Counter(answer.error for answer in answers if answer.error)
    pause = max(answer.longest_pause for answer in answers if not answer.error)
    good = not wrong and not crashes and handoffs > 0 and bool(errors) == order.fails
    print(
        f"{name}: {'as documented' if good else 'NOT AS DOCUMENTED'}. "
        f"Protocol {before} to {after}: {len(answers)} streams, "
        f"{errors.total()} failed, {wrong} wrong, longest pause {pause:.1f} s, "
        f"{handoffs} hand-offs between the new workers, tracebacks in {crashes or 'no log'}",
        flush=True,
    )
    for error, count in errors.most_common():
        print(f"    {count} x {error}", flush=True)
    return good


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= ORDERS.keys():
        sys.exit(f"{__doc__}\nThe orders: {', '.join(ORDERS)}")
    folder = Path(sys.argv[1]).resolve()
    if not (folder / "baton").is_dir():
        sys.exit(f"error: {folder} is not a checkout of Baton")
    sys.exit(not all([check(folder, name) for name in sys.argv[2:] or ORDERS]))
