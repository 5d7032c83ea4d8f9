"""The planner's simulated fleet: one router, and workers whose hardware only takes time."""

from collections.abc import Callable
from functools import partial
from math import inf
from random import Random

from baton.sim.cluster import SimCluster, SimRouter, SimWorker, WorkerParts, over_the_wire
from baton.sim.timeline import Call, Process
from baton.tools.plan.deployment import MESSAGE_SECONDS, Deployment, FleetLayout
from baton.tools.plan.hardware import Port, SimDevice, ending_at
from baton.tools.plan.traffic import Request
from common.kvcache.pages import PagePool
from common.kvcache.prefix import PrefixCache
from common.settings import WorkerSettings
from common.step import BatchLimits, Step
from common.wire.info import Role
from common.wire.messages import Message
from kvtransfer.handoff import LAYER_GROUPS, Read, ReadEnded, layer_group_ends
from kvtransfer.ranges import PageLayout
from router.cluster.driver import TICK_SECONDS
from router.core.actions import Abort, Action, Emit
from router.core.dispatcher import Dispatcher
from router.core.sequence import ModelKey, RoutedSequence

MODEL = "planned"
VOCAB_SIZE = 2**31 - 1
"""Prompts are made distinct by giving each of their blocks a token of its own."""


class Stream:
    """What one client has seen of its answer."""

    __slots__ = ("first_at", "last_at", "request", "sent_at", "slow_gaps", "tokens")

    def __init__(self, request: Request, now: float) -> None:
        self.request, self.sent_at = request, now
        self.first_at = self.last_at = now
        self.tokens = self.slow_gaps = 0

    @property
    def ended(self) -> bool:
        return self.tokens == self.request.output_tokens


class Cluster(SimCluster):
    """Calls `on_end` after an answer's last token, and counts ITLs above `slow_gap` seconds."""

    def __init__(
        self,
        deployment: Deployment,
        layout: FleetLayout,
        on_end: Callable[[Stream], None],
        slow_gap: float = inf,
    ) -> None:
        super().__init__()
        self.on_end, self.slow_gap = on_end, slow_gap
        self.open: dict[RoutedSequence, Stream] = {}
        self.ports: dict[str, Port] = {}
        self._router = _Router(self, Dispatcher(deployment.policy, Random(0), self.timeline.now))
        for number in range(layout.prefill + layout.decode):
            role: Role = "prefill" if number < layout.prefill else "decode"
            worker = _Worker(self, role, number, layout.chunk_tokens, deployment)
            self._router.connect(worker, f"router of {number}".encode())
        self._router.handle(self._router.tick)
        # Until every worker has answered the router.
        self.timeline.after(TICK_SECONDS, self.timeline.stop)
        self.timeline.run()

    def submit(self, request: Request) -> Stream:
        model = ModelKey(MODEL, MODEL)
        sampling = ending_at(request.prompt_tokens + request.output_tokens)
        sequence = RoutedSequence(model, request.prompt(), request.max_tokens, sampling)
        stream = self.open[sequence] = Stream(request, self.timeline.now)
        self._router.handle(self._router.core.submit, sequence)
        return stream

    def totals(self) -> dict[str, float]:
        """The workers' counters, summed."""
        totals: dict[str, float] = {}
        for worker in self.workers.values():
            for name, value in worker.scheduler.stats().items():
                totals[name] = totals.get(name, 0) + value
        return totals

    def carry(
        self, sender: Process, receiver: Process, deliver: Call, origin: object, message: Message
    ) -> None:
        if receiver is self._router:  # At once, which halves the events and changes no ITL.
            return receiver.handle(deliver, origin, message)
        if sender is not self._router:
            message = over_the_wire(message)
        receiver.post(MESSAGE_SECONDS, deliver, origin, message)


class _Router(SimRouter):
    def __init__(self, cluster: Cluster, core: Dispatcher) -> None:
        super().__init__(cluster, "router", core)
        self._streams, self._on_end, self._slow = cluster.open, cluster.on_end, cluster.slow_gap

    def tick(self) -> None:
        self.core.tick(self.timeline.now)
        self.post(TICK_SECONDS, self.tick)

    def emit(self, emit: Emit) -> None:
        stream, now = self._streams[emit.sequence], self.timeline.now
        if emit.token is not None:
            if not stream.tokens:
                stream.first_at = now
            elif now - stream.last_at > self._slow:
                stream.slow_gaps += 1
            stream.tokens += 1
            stream.last_at = now
        if emit.finish:
            self.timeline.at(now, self._on_end, self._streams.pop(emit.sequence))

    def perform(self, action: Action) -> None:
        if type(action) is Abort:
            raise ValueError(f"the simulated fleet refused a request: {action.detail}")


class _Worker(SimWorker):
    def __init__(
        self, cluster: Cluster, role: Role, number: int, chunk_tokens: int, deployment: Deployment
    ) -> None:
        parts = _parts(deployment, chunk_tokens)
        super().__init__(cluster, f"{role}{number}:1", role, number, parts, Random(number))
        self._ports = cluster.ports
        self._ports[self.name] = Port(self.timeline, deployment.link_bytes_per_s)
        self._device = SimDevice(self.timeline, deployment, partial(self.handle, self.settle))
        self.post(self.tick_seconds, self.tick)

    def launch(self, step: Step) -> None:
        self._device.launch(step)

    def start_read(self, read: Read, ended: ReadEnded) -> None:
        size = sum(block.length for block in read.blocks)
        end = max(self._ports[name].carry(size) for name in (self.name, read.segment))
        self.timeline.at(end, self.handle, ended, True, end)


def _parts(deployment: Deployment, chunk_tokens: int) -> WorkerParts:
    size, shape = deployment.page_size, deployment.shape
    settings = WorkerSettings(
        MODEL,
        admission=deployment.admission,
        clip_max_new_tokens=deployment.clip_max_new_tokens,
        reserved_decode_tokens=deployment.reserved_decode_tokens,
        step_timeout=inf,  # A simulated step or read may be slow, but it never stalls.
        transfer_timeout=inf,
    )
    rows, cache = deployment.max_running_requests, deployment.prefix_cache
    return WorkerParts(
        settings,
        BatchLimits(VOCAB_SIZE, deployment.max_model_len, rows, chunk_tokens),
        PagePool(deployment.kv_tokens // size, size, PrefixCache() if cache else None),
        PageLayout(shape.layers, size * shape.kv_token_bytes // shape.layers),
        layer_group_ends(shape.layers, LAYER_GROUPS),
    )
