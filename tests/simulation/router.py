"""A router that finds its workers as discovery does, and gives its clients their tokens."""

from baton.sim.cluster import SimRouter
from router.core.actions import Abort, Incident, Planned, Replanned
from router.core.dispatcher import Dispatcher
from tests.simulation.process import Fallible

TICK_SECONDS = 0.25


class Router(Fallible, SimRouter):
    def __init__(self, cluster, name):
        core = Dispatcher(cluster.policy, cluster.random, cluster.timeline.now)
        super().__init__(cluster, name, core)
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
            self.core.end(client.sequence)

    def crash(self):
        self.alive = False
        for client in self._clients.values():
            client.outcome = client.outcome or "lost its router"

    def disconnected(self, address, identity):
        if self.connections.get(address) == identity:
            self.core.disconnected(address)

    def emit(self, emit):
        client = self._clients[emit.sequence]
        client.on_token(emit.token, emit.logprobs, emit.finish)
        if len(client.tokens) == client.spec.cancel_after_tokens:
            self.cancel(client)
        elif emit.finish and client.outcome == emit.finish:
            self.cluster.follow_up(client)

    def perform(self, action):
        kind, note = type(action), self.cluster.note
        if kind is Abort:
            self._clients[action.sequence].on_abort(action.reason, action.detail)
        elif kind is Planned:
            note(f"attempts: {action.route}")
        elif kind is Replanned:
            note(f"retries: {action.cause}")
        elif kind is Incident:
            note(f"incidents: {action.kind}")

    def _submit(self, client):
        model = self.cluster.scenario.updates and self.core.fleet.choose_model(None)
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
        cluster, cut = self.cluster, self.cluster.network.is_cut
        for address, worker in cluster.workers.items():
            if address in self.connections or not worker.alive or worker.frozen:
                continue
            if not cut(self.name, address) and not cut(address, self.name):
                self.connect(worker, cluster.random.randbytes(8))
        self.post(TICK_SECONDS, self._tick)
