"""Clusters whose workers have `switches` for faults, and streams to send through them."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from tempfile import TemporaryDirectory
from uuid import uuid4

from tests.e2e.faults import saboteur
from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model

CHUNK, PROMPT, OUTPUT = 64, 150, 40


class Fleet(Cluster):
    def __init__(self, model=None, env=None, **flags):
        super().__init__(model or tiny_model(), env, **{"chunk_tokens": CHUNK} | flags)
        self.background = ThreadPoolExecutor(64)
        self._folders = []

    def __exit__(self, *error):
        super().__exit__(*error)
        self.background.shutdown(cancel_futures=True)
        for folder in self._folders:
            folder.cleanup()

    def hold(self, workers, switch, position=0):
        for worker in workers:
            worker.switches.set(switch, position)

    def wait_holding(self, workers):
        """Returns those of the workers in which something waits."""
        return wait_until(
            lambda: [worker for worker in workers if worker.switches.marked("holding")], "a hold"
        )

    def let_go(self):
        for worker in self.workers:
            worker.switches.clear()

    def together(self, count, send, *arguments, **keywords):
        """What `send` returns. No decode step runs until its `count` requests have all come."""
        self.wait_active("decode", 0)
        self.hold(self.decodes, "hold_step")
        try:
            sent = self.background.submit(send, *arguments, **keywords)
            self.wait_active("decode", count)
        finally:
            self.let_go()
        return sent.result()

    def restart_once_held(self, worker):
        """Nothing holds the new process."""
        self.wait_holding([worker])
        worker.kill()
        self.let_go()
        worker.restart()

    def wait_active(self, role, count):
        wait_until(
            lambda: self.total(role, "requests_active") == count, f"{count} requests on {role}"
        )

    def wait_active_on(self, worker, count):
        wait_until(lambda: worker.stats()["requests_active"] == count, f"{count} on {worker.name}")

    def hand_off_once(self, seconds=30):
        """Sooner or later, and with every answer right meanwhile."""
        cases, before = self.reference.cases([40], 4), self.total("decode", "handoffs")

        def handed_off():
            self.client.assert_right(cases, cache_salt=uuid4().hex)
            return self.total("decode", "handoffs") > before

        wait_until(handed_off, "a hand-off", seconds)

    def send_and_stay(self, prompt, max_tokens):
        """A request whose client can leave, by `close`, even before the response has begun."""
        connection = HTTPConnection(self.routers[0].address)
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        connection.request("POST", "/v1/completions", json.dumps(body))
        return connection

    def failovers(self, **cause):
        return self.routers[0].metric("baton_router_failovers_total", **cause)

    def incidents(self, **kind):
        return self.routers[0].metric("baton_router_incidents_total", **kind)

    def is_ready(self, worker):
        """As the first router sees it."""
        listed = self.routers[0].get("/workers")
        return any(entry["address"] == worker.address and entry["ready"] for entry in listed)

    def _add(self, nodes, role, flags):
        node = super()._add(nodes, role, flags)
        if role != "router":
            self._folders.append(TemporaryDirectory(prefix="baton-switches-"))
            node.module, node.switches = (
                saboteur.__name__,
                saboteur.Switches(self._folders[-1].name),
            )
            node.env[saboteur.FOLDER_VARIABLE] = self._folders[-1].name
        return node


class Streams:
    """Two greedy and two seeded streams, and what they give when nothing disturbs them."""

    def __init__(self, fleet):
        self._fleet = fleet
        cases = fleet.reference.cases([PROMPT] * 2, OUTPUT)
        kinds = {}, {"temperature": 1, "seed": 3}
        self._requests = [(case.prompt, sampling) for sampling in kinds for case in cases]
        self._expected = self.begin()._outputs()
        assert [tokens for tokens, _ in self._expected[:2]] == [case.expected for case in cases]
        fleet.wait_idle()

    def __len__(self):
        return len(self._requests)

    def begin(self):
        """Each under a new salt, so that it goes through every stage."""
        submit = self._fleet.background.submit
        complete = self._fleet.client.complete_anew
        self._open = [submit(complete, p, OUTPUT, True, **fields) for p, fields in self._requests]
        return self

    def begin_and_hold_halfway(self):
        """Returns the decode workers, each stopped in the middle of its streams."""
        fleet = self._fleet
        fleet.hold(fleet.decodes, "hold_step", PROMPT + OUTPUT // 2)
        self.begin()
        fleet.wait_active("decode", len(self))
        return fleet.wait_holding(fleet.decodes)

    def assert_undisturbed(self):
        assert self._outputs() == self._expected

    def _outputs(self):
        return [(stream.result().tokens, stream.result().text) for stream in self._open]
