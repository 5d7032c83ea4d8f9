"""A router process: the real core, driven as the driver and discovery drive it."""

from dataclasses import dataclass

from router.core.actions import Abort, Disconnect, Emit, Incident, Planned, Replanned, Send
from router.core.dispatcher import Dispatcher
from tests.simulation.timeline import Process

TICK_SECONDS = 0.25


@dataclass(eq=False)
class Link:
    address: str
    identity: bytes


class Router(Process):
    def __init__(self, cluster, name):
        super().__init__(cluster.timeline, name)
        self._cluster = cluster
        self.core = Dispatcher(cluster.policy, cluster.random, self.timeline.now)
        self.links = {}
        self._clients = {}
        self.post(0.02 * cluster.random.random(), self._tick)

    @property
    def clean(self):
        workers = self.core.fleet.workers.values()
        return not len(self.core.queue) and not any(w.attempts or w.unproven for w in workers)

    def submit(self, client):
        self._clients |= {choice.sequence: choice for choice in client.choices}
        self.post(0, self._submit, client)

    def cancel(self, client):
        if not client.outcome:
            client.outcome = "cancelled"
            self.core.cancel(client.sequence)

    def crash(self):
        self.alive = False
        for client in self._clients.values():
            client.outcome = client.outcome or "lost its router"

    def disconnected(self, link):
        if self.links.get(link.address) is link:
            self.core.disconnected(link.address)

    def react(self):
        while actions := self.core.take_actions():
            for action in actions:
                self._perform(action)

    def _submit(self, client):
        model = self._cluster.scenario.updates and self.core.fleet.choose_model(None)
        if model is None:
            return self.post(TICK_SECONDS, self._submit, client)
        for choice in client.choices:
            choice.sequence.model = model or choice.sequence.model
            self.core.submit(choice.sequence)
        if (seconds := client.spec.cancel_after_seconds) is not None:
            self.post(seconds, lambda: [self.cancel(choice) for choice in client.choices])

    def _tick(self):
        self.core.tick(self.timeline.now)
        self.react()
        cluster, cut = self._cluster, self._cluster.network.is_cut
        for address, worker in cluster.workers.items():
            if address in self.links or not worker.alive or worker.frozen:
                continue
            if not cut(self.name, address) and not cut(address, self.name):
                link = self.links[address] = Link(address, cluster.random.randbytes(8))
                cluster.peers[link.identity] = self, self._receive, link
                self.core.join(address, worker.info)
        self.post(TICK_SECONDS, self._tick)

    def _receive(self, link, message):
        if self.links.get(link.address) is link:
            self.core.receive(link.address, message)

    def _perform(self, action):
        cluster, kind = self._cluster, type(action)
        if kind is Send:
            worker, link = cluster.workers[action.address], self.links[action.address]
            cluster.network.send(self, worker, worker.receive, link.identity, action.message)
        elif kind is Emit:
            client = self._clients[action.sequence]
            client.on_token(action.token, action.logprobs, action.finish)
            if len(client.tokens) == client.spec.cancel_after_tokens:
                self.cancel(client)
            elif action.finish and client.outcome == action.finish:
                cluster.follow_up(client)
        elif kind is Abort:
            self._clients[action.sequence].on_abort(action.reason, action.detail)
        elif kind is Disconnect:
            del self.links[action.address]
        elif kind is Planned:
            cluster.note(f"attempts: {action.route}")
        elif kind is Replanned:
            cluster.note(f"retries: {action.cause}")
        elif kind is Incident:
            cluster.note(f"incidents: {action.kind}")
