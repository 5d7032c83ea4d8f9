"""The planner's simulated fleet: one router, and workers whose hardware only takes time."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from operator import sub
from random import Random

from msgspec.structs import replace

from baton.sim.cluster import SimCluster, SimRouter, SimWorker, WorkerParts, over_the_wire
from baton.sim.timeline import Call, SimProcess, Timeline
from baton.tools.plan.deployment import Deployment, FleetLayout, WorkerModel
from baton.tools.plan.hardware import Gpus, Link
from baton.tools.plan.store import CacheTiers, PlannedStore
from common.kvcache.pages import PagePool
from common.kvcache.prefix import PrefixCache
from common.settings import WorkerSettings
from common.step import BatchLimits, LayersDone, Step, StepResult
from common.wire.info import Role
from common.wire.messages import Message, Sampling
from kvtransfer.handoff import LAYER_GROUPS, Read, ReadEnded, layer_group_ends
from router.cluster.driver import TICK_SECONDS
from router.core.actions import Abort, Action, Emit
from router.core.dispatcher import Dispatcher, DispatchSettings
from router.core.sequence import ModelKey, RoutedSequence

MODEL = "planned"
VOCAB_SIZE = 2**31 - 1
"""Prompts are made distinct by giving each of their blocks a token of its own."""
END_TOKEN, OUTPUT_TOKEN, FIRST_PROMPT_TOKEN = range(3)
MESSAGE_SECONDS = 0.0005
"""The time that a message to a worker takes, including waking its thread."""


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    at: float
    """Seconds after the first, as recorded."""
    prompt_tokens: int
    output_tokens: int
    max_tokens: int
    """The limit that the client asks for."""
    blocks: tuple[int, ...]
    """The token that fills each `block_tokens` of the prompt."""
    block_tokens: int

    def prompt(self) -> list[int]:
        tokens: list[int] = []
        for token in self.blocks:
            tokens += [token] * self.block_tokens
        del tokens[self.prompt_tokens :]
        return tokens


class PlannedStream:
    """What one client has seen of its answer."""

    __slots__ = ("request", "sent_at", "times")

    def __init__(self, request: PlannedRequest, now: float) -> None:
        self.request, self.sent_at = request, now
        self.times: list[float] = []
        """When each token came."""

    @property
    def tokens(self) -> int:
        return len(self.times)

    @property
    def ended(self) -> bool:
        return self.tokens == self.request.output_tokens

    @property
    def first_at(self) -> float:
        return self.times[0] if self.times else self.sent_at

    @property
    def last_at(self) -> float:
        return self.times[-1] if self.times else self.sent_at

    @property
    def itls(self) -> list[float]:
        return list(map(sub, self.times[1:], self.times))


class PlannedFleet(SimCluster):
    """Calls `on_end` after an answer's last token."""

    def __init__(
        self, deployment: Deployment, layout: FleetLayout, on_end: Callable[[PlannedStream], None]
    ) -> None:
        super().__init__(Timeline())
        self.on_end = on_end
        self.open: dict[RoutedSequence, PlannedStream] = {}
        self._flags = flags = deployment.settings
        policy = DispatchSettings(
            routing=flags.policy,
            local_prefill_tokens=flags.local_prefill_tokens,
            ttft_target=flags.ttft_target_ms / 1000,
        )
        self.store = None
        if flags.kv_store_gb:
            self.store = PlannedStore(self.timeline, flags.kv_store_gb, flags.store_gb_per_s)
        self._router = _PlannedRouter(self, Dispatcher(policy, Random(0), self.timeline.now))
        self._add_workers(
            "prefill", layout.prefill, deployment.worker(layout.prefill_ranks), layout
        )
        self._add_workers("decode", layout.decode, deployment.worker(layout.decode_ranks), layout)
        self._router.handle(self._router.tick)
        # Until every worker has answered the router.
        self.timeline.after(TICK_SECONDS, self.timeline.stop)
        self.timeline.run()

    def _add_workers(self, role: Role, count: int, model: WorkerModel, layout: FleetLayout) -> None:
        """To a router, each data-parallel group is a worker."""
        for _ in range(count):
            gpus = Gpus(self.timeline, model)
            for group in range(model.ranks.dp_size):
                number = len(self.workers)
                worker = _PlannedWorker(self, role, number, layout, gpus, group)
                self._router.connect(worker, f"router of {number}".encode())

    def submit(self, request: PlannedRequest) -> PlannedStream:
        model = ModelKey(MODEL, MODEL)
        # The seed tells the device where the answer ends, which the schedulers must not know.
        last = request.prompt_tokens + request.output_tokens - 1
        sampling = Sampling(seed=last, stop_token_ids=(END_TOKEN,))
        sequence = RoutedSequence(model, request.prompt(), request.max_tokens, sampling)
        stream = self.open[sequence] = PlannedStream(request, self.timeline.now)
        intake = self._flags.intake_seconds(request.prompt_tokens)
        self._router.post(intake, self._router.core.submit, sequence)
        return stream

    def totals(self) -> dict[str, float]:
        """The workers' counters, summed."""
        totals: dict[str, float] = {}
        for worker in self.workers.values():
            for name, value in worker.scheduler.stats().items():
                totals[name] = totals.get(name, 0) + value
        return totals

    def carry(
        self,
        sender: SimProcess,
        receiver: SimProcess,
        deliver: Call,
        origin: object,
        message: Message,
    ) -> None:
        if receiver is self._router:  # At once, which halves the events and changes no ITL.
            return receiver.handle(deliver, origin, message)
        if sender is not self._router:
            message = over_the_wire(message)
        receiver.post(MESSAGE_SECONDS, deliver, origin, message)


class _PlannedRouter(SimRouter):
    def __init__(self, cluster: PlannedFleet, core: Dispatcher) -> None:
        super().__init__(cluster, "router", core)
        self._streams, self._on_end = cluster.open, cluster.on_end

    def tick(self) -> None:
        self.core.tick(self.timeline.now)
        self.post(TICK_SECONDS, self.tick)

    def emit(self, emit: Emit) -> None:
        now = self.timeline.now
        if emit.token is not None:
            self._streams[emit.sequence].times.append(now)
        if emit.finish:
            self.timeline.at(now, self._on_end, self._streams.pop(emit.sequence))

    def perform(self, action: Action) -> None:
        if type(action) is Abort:
            raise ValueError(f"the simulated fleet refused a request: {action.detail}")


class _PlannedWorker(SimWorker):
    def __init__(
        self,
        cluster: PlannedFleet,
        role: Role,
        number: int,
        layout: FleetLayout,
        gpus: Gpus,
        group: int,
    ) -> None:
        self._gpus, self._group, self._model = gpus, group, gpus.model
        ranks, flags = gpus.model.ranks, gpus.model.deployment.settings
        self._link = Link(cluster.timeline, flags.link_gb_per_s * ranks.ranks / ranks.dp_size)
        tiers = CacheTiers(cluster.timeline, gpus.model, self._link, cluster.store, self.handle)
        parts = _parts(gpus.model, layout, tiers)
        super().__init__(cluster, f"{role}{number}:1", role, number, parts, Random(number))
        if ranks.dp_attention:  # A router only asks whether the first group has any siblings.
            self._info = replace(self._info, dp_rank=group, siblings=() if group else (self.name,))
        self.post(self.tick_seconds, self.tick)

    def launch(self, step: Step) -> None:
        self._gpus.launch(self._group, step, self._report)

    def _report(self, step: Step, began: float, end: float) -> None:
        for layers in step.layer_groups:
            done_at = began + (end - began) * layers / self._model.load.shape.layers
            self.timeline.at(min(done_at, end), self.handle, self.settle, LayersDone(layers))
        tokens = [
            END_TOKEN if step.starts[row] + step.counts[row] == sampling.seed else OUTPUT_TOKEN
            for row, sampling in zip(step.samples, step.samplings, strict=True)
        ]
        self.timeline.at(end, self.handle, self.settle, StepResult(tokens, {}))

    def start_read(self, read: Read, ended: ReadEnded) -> None:
        """Each rank pulls whole pages, so bytes move once for every rank that needs a part."""
        source = self.cluster.workers[read.segment]
        assert isinstance(source, _PlannedWorker)
        share = max(self._model.load.kv_share, source._model.load.kv_share)
        nbytes = read.nbytes * share * self._model.ranks.attention_size
        end = max(self._link.carry(nbytes), source._link.carry(nbytes))
        self.timeline.at(end, self.handle, ended, True, end)


def _parts(model: WorkerModel, fleet: FleetLayout, tiers: CacheTiers) -> WorkerParts:
    flags, shape = model.deployment.settings, model.deployment.shape
    settings = WorkerSettings(
        MODEL,
        admission=flags.admission,
        clip_max_new_tokens=flags.clip_max_new_tokens,
        reserved_decode_tokens=flags.reserved_decode_tokens,
        step_timeout=inf,  # A simulated step or read may be slow, but it never stalls.
        transfer_timeout=inf,
    )
    limits = BatchLimits(
        VOCAB_SIZE,
        model.deployment.max_model_len,
        flags.max_running_requests,
        fleet.chunk_tokens,
        fleet.itl_target_ms / 1000,
        model.steps_in_flight,
    )
    layout = shape.cache_layout(flags.page_size)
    footprint = layout.footprint(limits.tokens_in_flight)
    cache = PrefixCache() if flags.prefix_cache else None
    return WorkerParts(
        settings,
        limits,
        PagePool(model.pages, footprint, cache, tiers.extend(cache) if cache else None),
        layout,
        layer_group_ends(shape.layers, LAYER_GROUPS),
    )
