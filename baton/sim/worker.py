"""A simulated worker: the real engine, policy, pool and hand-off, driven as their loop does."""

from collections.abc import Callable, Mapping
from math import inf
from random import Random

import msgspec

from baton.sim.timeline import Timeline
from baton.tools.plan.deployment import MESSAGE_SECONDS, Deployment
from baton.tools.plan.hardware import Port, SimDevice
from common.kvcache.pages import PagePool
from common.kvcache.prefix import PrefixCache
from common.scheduler.policy import RoleScheduler
from common.scheduler.requests import RequestTable
from common.scheduler.scheduler import Engine
from common.step import BatchLimits, LayersDone, StepResult
from common.wire.info import Compatibility, Role, WorkerInfo
from common.wire.messages import PROTOCOL_VERSION, Message, ToDecode, ToWorker
from common.worker.engine import TICK_SECONDS
from decode_node.learned import ESTIMATES
from decode_node.scheduler import DecodeScheduler
from kvtransfer.ranges import PageLayout
from kvtransfer.receiver import Read, ReceiverSetup
from kvtransfer.sender import SenderSetup
from prefill_node.scheduler import PrefillScheduler, layer_group_ends

ROUTER = b"router"
MODEL = "planned"
WEIGHT_VERSION = "0"
VOCAB_SIZE = 2**31 - 1
"""Prompts are made distinct by giving each of their blocks a token of its own."""
BANDS = 4
"""A worker's default over a network."""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(ToWorker | ToDecode).decode


class SimWorker:
    """`peers` holds every worker by its address, once all have been made."""

    def __init__(
        self,
        role: Role,
        number: int,
        chunk_tokens: int,
        deployment: Deployment,
        timeline: Timeline,
        peers: Mapping[str, "SimWorker"],
        to_router: Callable[[str, Message], None],
    ) -> None:
        self.address = f"{role}{number}:1"
        self._deployment, self._timeline = deployment, timeline
        self._peers, self._to_router = peers, to_router
        self.info = _describe(role, number, deployment)
        self.port = Port(timeline, deployment.link_bytes_per_s)
        self._device = SimDevice(timeline, deployment, self._report)
        size = deployment.page_size
        cache = PrefixCache(WEIGHT_VERSION) if deployment.prefix_cache else None
        pool, requests = (
            PagePool(deployment.kv_tokens // size, size, cache),
            RequestTable(self._reply),
        )
        limits = BatchLimits(
            VOCAB_SIZE, deployment.max_model_len, deployment.max_running_requests, chunk_tokens
        )
        policy = (
            self._prefill_policy(pool, requests)
            if role == "prefill"
            else self._decode_policy(pool, requests, limits)
        )
        self.engine = Engine(number, limits, pool, requests, policy, step_timeout=inf)
        timeline.after(TICK_SECONDS, self._tick)

    def receive(self, peer: bytes, message: Message) -> None:
        self.engine.receive(peer, message, self._timeline.now)
        self._schedule()

    def _report(self, event: LayersDone | StepResult) -> None:
        self.engine.report(event, self._timeline.now)
        self._schedule()

    def _tick(self) -> None:
        self.engine.tick(self._timeline.now)
        self._schedule()
        self._timeline.after(TICK_SECONDS, self._tick)

    def _schedule(self) -> None:
        while step := self.engine.schedule(self._timeline.now):
            self._device.launch(step)

    def _reply(self, peer: bytes, message: Message) -> None:
        if peer == ROUTER:
            self._to_router(self.address, message)
        else:
            self._send(peer.decode(), message)

    def _send(self, address: str, message: Message) -> None:
        # An offer refers to its sender's own list of pages, which may change before it arrives.
        copy, receive = _decode(_encode(message)), self._peers[address].receive
        self._timeline.after(MESSAGE_SECONDS, receive, self.address.encode(), copy)

    def _prefill_policy(self, pool: PagePool, requests: RequestTable) -> RoleScheduler:
        layers, digest = self._deployment.shape.layers, self.info.compatibility.digest()
        random = Random(self.info.instance)
        leases = SenderSetup(self.address, 0, pool.total, digest, self._reply, random)
        return PrefillScheduler(pool, requests, leases, layer_group_ends(layers, BANDS))

    def _decode_policy(
        self, pool: PagePool, requests: RequestTable, limits: BatchLimits
    ) -> RoleScheduler:
        def start(read: Read) -> None:
            size = sum(block.length for block in read.blocks)
            ends = max(self.port.carry(size), self._peers[read.segment].port.carry(size))
            self._timeline.at(ends, ended, read)

        def ended(read: Read) -> None:
            policy.receiver.read_ended(read, True, self._timeline.now)
            self._schedule()

        deployment, same = self._deployment, self.info.compatibility
        layers = deployment.shape.layers
        layout = PageLayout(layers, same.page_bytes // layers)
        # A simulated read may be slow, but it never stalls.
        pulls = ReceiverSetup(layout, same.digest(), inf, self._send, start)
        kind = ESTIMATES[deployment.admission]
        estimates = kind(deployment.clip_max_new_tokens, deployment.reserved_decode_tokens)
        policy = DecodeScheduler(pool, requests, limits, estimates, pulls)
        return policy


def _describe(role: Role, number: int, deployment: Deployment) -> WorkerInfo:
    size = deployment.page_size
    return WorkerInfo(
        role=role,
        instance=number,
        state="ready",
        advertise_host=f"{role}{number}",
        message_port=1,
        served_model_name=MODEL,
        vocab_size=VOCAB_SIZE,
        max_model_len=deployment.max_model_len,
        kv_tokens_total=deployment.kv_tokens // size * size,
        max_running_requests=deployment.max_running_requests,
        compatibility=Compatibility(
            protocol=PROTOCOL_VERSION,
            transport="rdma",
            checkpoint=MODEL,
            weight_version=WEIGHT_VERSION,
            dtype="auto",
            kv_dtype="auto",
            quantization="auto",
            page_size=size,
            page_bytes=size * deployment.shape.kv_token_bytes,
        ),
        prefix_cache=deployment.prefix_cache,
    )
