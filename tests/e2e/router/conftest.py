from contextlib import ExitStack

import pytest

from tests.e2e.router.echo import EchoWorker
from tests.support.cluster import Node, environment, wait_until


class Rig:
    """Real routers in front of echo workers. All of them end with the test."""

    def __init__(self, stack):
        self._stack = stack

    def worker(self, role="decode", **options):
        worker = EchoWorker(role, **options)
        self._stack.callback(worker.close)
        return worker

    def unstarted(self, *workers, **flags):
        fleet = {r: [w.address for w in workers if w.role == r] for r in ("prefill", "decode")}
        env = {name: value for name, value in environment().items() if "BATON_" not in name}
        node = Node("router", "router", fleet | flags, env)
        self._stack.callback(node.close)
        return node

    def router(self, *workers, **flags):
        node = self.unstarted(*workers, **flags).start().wait_ready()
        if len(workers) > 1:
            wait_until(lambda: all(w["ready"] for w in node.get("/workers")), "all workers")
        return node

    def router_of_two_processes(self, *workers, **flags):
        node = self.unstarted(*workers, processes=2, **flags).start().wait_ready()
        wait_until(lambda: sum(line.endswith("INFO ready") for line in node.log) == 2, "both")
        return node


@pytest.fixture
def rig():
    with ExitStack() as stack:
        yield Rig(stack)


@pytest.fixture(scope="module")
def module_rig():
    with ExitStack() as stack:
        yield Rig(stack)


@pytest.fixture(scope="module")
def shared(module_rig):
    prefill, decode = module_rig.worker("prefill"), module_rig.worker("decode")
    return module_rig.router(prefill, decode), prefill, decode


@pytest.fixture
def router(shared):
    """A router with default flags, shared by a module's tests. It must log no fault."""
    node, *workers = shared
    yield node
    for worker in workers:
        worker.pause_at = worker.rejection = worker.script = None
        worker.burst = 1
    assert not [line for line in node.log if "Traceback" in line or " ERROR " in line]


@pytest.fixture
def prefill(shared):
    return shared[1]


@pytest.fixture
def decode(shared):
    return shared[2]
