"""A worker process: the real engine and policy, driven as the engine loop drives them."""

from contextlib import suppress
from types import SimpleNamespace

from msgspec.structs import replace

from common.kvcache.prefix import PrefixCache
from common.scheduler.requests import RequestTable
from common.scheduler.scheduler import Engine
from common.step import BatchLimits
from common.wire.info import Compatibility, WorkerInfo
from common.wire.messages import PROTOCOL_VERSION
from common.wire.updates import weights_id
from common.worker.lifecycle import Conflict, Drain, Update
from decode_node.admission import Estimates
from decode_node.learned import ENOUGH, LearnedEstimates
from decode_node.scheduler import DecodeScheduler
from decode_node.speculation import Speculator
from kvtransfer.ranges import PageLayout
from kvtransfer.receiver import ReceiverSetup
from kvtransfer.sender import SenderSetup
from prefill_node.scheduler import PrefillScheduler
from tests.simulation.device import Device
from tests.simulation.host import Host
from tests.simulation.memory import Memory
from tests.simulation.model import LAYERS, VOCABULARY, Guesser
from tests.simulation.scenario import MAX_MODEL_LEN
from tests.simulation.timeline import Process
from tests.simulation.transfers import Transfers

TICK_SECONDS = 0.25
TRANSFER_TIMEOUT = 3.0
PROBE_SECONDS = 1.0
"""How long the supervisor lets a worker be sick before it restarts it."""
FAREWELL_SECONDS = 0.3
OTHER = {"prefill": "decode", "decode": "prefill"}


class Worker(Process):
    """Its name is its address, for HTTP, messages and transfers alike."""

    def __init__(self, cluster, name, spec):
        super().__init__(cluster.timeline, name)
        self._cluster, self.spec = cluster, spec
        self.vanished = False
        """Dead without closing its connections, as when its host loses power."""
        self.memory = Memory(spec.pages, spec.page_size, PrefixCache() if spec.cache else None)
        self.host = Host(self, cluster)
        if spec.cache and spec.host_pages:
            self.memory.cache.add_host_tier(spec.host_pages, self.host.start)
        self.device, self.transfers = Device(self, cluster), Transfers(self, cluster)
        limits = BatchLimits(VOCABULARY, MAX_MODEL_LEN, spec.max_rows, spec.chunk_tokens)
        self._info = describe(name, spec, cluster.random.getrandbits(63))
        self._identity = self._info.instance.to_bytes(8)
        cluster.peers[self._identity] = self, self.receive, b""
        requests = RequestTable(self._reply)
        self.policies = {role: self._make_policy(role, requests, limits) for role in OTHER}
        self.engine = Engine(
            self._info.instance,
            limits,
            self.memory,
            requests,
            self.policies[spec.role],
            spec.step_timeout,
        )
        self.engine.weights_id, self.weights = weights_id("hash", "0"), 0
        self._handoffs = self.policies["prefill"].sender.handoffs
        self._probed = self._ticking = False
        self._wake_at = 0.0
        self.ordered_lengths = {}

    @property
    def clean(self):
        stats = self.engine.stats()
        pulls = len(self.policies["decode"].receiver)
        held = stats["kv_tokens_used"], stats["requests_active"], stats["requests_waiting"]
        return not (any(held) or pulls or self._handoffs)

    @property
    def info(self):
        engine = self.engine
        return replace(
            self._info, instance=engine.instance, role=engine.policy.role, state=engine.state
        )

    @property
    def claimable(self):
        return self.alive and not (self.frozen or self.engine.fault or self.engine.exiting)

    def stage(self, serial):
        self.post(0, self.engine.set_update, Update(serial))

    def commit(self, order, serial, drain_seconds):
        """As its updater does. The weights change first, and the engine hears of it later."""

        def close():
            grace = {"hand_over": drain_seconds, "abort": 0.0}.get(order.turn)
            deadline = None if grace is None else self.timeline.now + grace
            self.engine.set_update(Update(serial, assign, deadline))

        def assign():
            self.weights = int(order.weight_version)
            self.post(self._cluster.random.choice([0.001, 0.05, 1.0]), self._renew, order)

        def stay():
            self._info = replace(self._info, last_update=order.update)

        self.post(0, stay if order.turn == "stay" else close)

    def release(self, serial):
        def ask():
            if self.engine.update and self.engine.update.serial == serial:
                self.engine.set_update(None)

        self.post(0, ask)

    def _renew(self, order):
        checkpoint, version = order.checkpoint, order.weight_version
        weights = replace(self._info.compatibility, checkpoint=checkpoint, weight_version=version)
        self._info = replace(self._info, compatibility=weights, last_update=order.update)
        self.policies["prefill"].sender.expect(weights.digest())
        self.policies["decode"].receiver.expect(weights.digest())
        instance = self._cluster.random.getrandbits(63)
        self.engine.renew(instance, weights_id(checkpoint, version), version)

    def switch(self, role, seconds):
        """As its HTTP route does."""

        def ask():
            successor = self.policies[role], self._cluster.random.getrandbits(63)
            drain = Drain(self.timeline.now + seconds, successor=successor)
            with suppress(Conflict):
                self.engine.set_duty(None if self.engine.policy.role == role else drain)

        self.post(0, ask)

    def receive(self, peer, message):
        if job := getattr(message, "job", None):
            for ordered in job, *getattr(message, "forks", ()):
                self.ordered_lengths[ordered.attempt] = len(job.prompt) + len(job.output)
        self.engine.receive(peer, message, self.timeline.now)

    def drain(self, seconds):
        self.post(0, lambda: self.engine.drain(self.timeline.now + seconds))

    def crash(self, vanish=False, notice=0.0):
        if self.alive:
            self.alive, self.vanished = False, vanish
            self._cluster.worker_ended(self, None if vanish else notice)

    def react(self):
        engine = self.engine
        if (
            not (engine.requests.sequences or self._ticking or engine.update)
            and engine.state == "ready"
        ):
            return self._audit()
        while step := engine.schedule(self.timeline.now):
            self.device.launch(step)
        self._audit()
        if (wait := engine.patience(self.timeline.now, TICK_SECONDS)) < TICK_SECONDS:
            self._wake_after(wait)
        if engine.drained:
            self._cluster.tally["workers drained"] += 1
            self.crash(notice=FAREWELL_SECONDS)
        elif engine.fault and not self._probed:
            self._probed = True
            self.timeline.after(PROBE_SECONDS, self._probe)
        if not self._ticking:
            self._ticking = True
            self.post(TICK_SECONDS * self._cluster.random.random(), self._tick)

    def _tick(self):
        """An idle worker is not ticked, which keeps a schedule cheap."""
        self.engine.tick(self.timeline.now)
        self._ticking = bool(
            self.engine.requests.sequences or self.memory.tokens_used or self.engine.update
        )
        if self._ticking:
            self.post(TICK_SECONDS, self._tick)

    def _wake_after(self, seconds):
        if self._wake_at <= self.timeline.now:
            self._wake_at = self.timeline.now + seconds + 1e-9
            self.post(seconds + 2e-9, lambda: None)

    def _probe(self):
        self._probed = False
        if self.engine.fault:
            self.crash()

    def _audit(self):
        if not self._cluster.count_users:
            return
        users = [s.block_table for s in self.engine.requests.sequences.values() if s.block_table]
        for batch in self.engine.running:
            users += batch.block_tables
        if self._handoffs:
            users += [h.source for h in self._handoffs.values() if h.lease_id is not None]
        users += self.transfers.open.values()
        if self.engine.pause and self.engine.pause.block_table:
            users.append(self.engine.pause.block_table)
        self.memory.audit(users + self.host.restoring)

    def _reply(self, peer, message):
        receiver, deliver, origin = self._cluster.peers[peer]
        self._cluster.network.send(self, receiver, deliver, origin, message)

    def _send(self, address, message):
        peer = self._cluster.workers[address]
        self._cluster.network.send(self, peer, peer.receive, self._identity, message)

    def _make_policy(self, role, requests, limits):
        spec, digest = self.spec, self._info.compatibility.digest()
        if role == "prefill":
            leases = SenderSetup(
                self.name, 0, spec.pages, digest, self._reply, self._cluster.random
            )
            return PrefillScheduler(self.memory, requests, leases, spec.layer_groups)
        layout = PageLayout(LAYERS, spec.page_size)
        pulls = ReceiverSetup(layout, digest, TRANSFER_TIMEOUT, self._send, self.transfers.start)
        estimates = (LearnedEstimates if spec.past_outputs else Estimates)(spec.clip, spec.reserve)
        for length in spec.past_outputs * ENOUGH:
            estimates.ended(SimpleNamespace(generated=length))
        proposer = Guesser(self._cluster.random, self)
        speculator = Speculator(proposer, spec.drafts, self.memory, spec.max_rows)
        more = spec.yield_seconds, speculator if spec.drafts else None, spec.yield_always
        return DecodeScheduler(self.memory, requests, limits, estimates, pulls, *more)


def describe(name, spec, instance):
    host, port = name.split(":")
    layout = spec.page_size, LAYERS * spec.page_size
    same = Compatibility(PROTOCOL_VERSION, "tcp", "hash", "0", "int", "auto", "auto", *layout)
    limits = VOCABULARY, MAX_MODEL_LEN, spec.tokens, spec.max_rows
    where = spec.role, instance, "ready", host, int(port), "hash"
    return WorkerInfo(*where, *limits, same, prefix_cache=spec.cache, text_digest="hash")
