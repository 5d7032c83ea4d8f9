"""The router's view of one worker process, and of the attempts that it was given."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from common.wire.adapters import WorkerAdapters
from common.wire.address import Address
from common.wire.info import WorkerInfo
from common.wire.messages import Activations, Pong, State, StoreState, Tokens
from common.wire.prefix import Key
from common.wire.request_class import RequestClass
from router.core.forecast import Forecast
from router.core.index import WorkerPages
from router.core.sequence import ModelKey, RoutedSequence

MIN_WORKER_QUEUE = 32
CLASS_QUEUE = 16
"""This many of each request class may wait on a decode worker, even if its queue is full."""
LOAD_PONGS = 10


@dataclass(slots=True)
class AttemptLoad:
    """What an attempt adds to one worker's load, in tokens."""

    work: int = 0
    """The tokens to compute before its first token. Tokens to transfer count as a fraction."""
    computes: range = range(0)
    """The positions that the worker computes itself."""
    tail: int = 0
    memory: int = 0
    prefix: Key | None = None
    """The key of the last prompt page that is expected to be cached on the worker."""
    coming: list[Key] = field(default_factory=list)
    """The keys of the later pages, which it will add to the cache. They start at `first_page`."""
    first_page: int = 0
    probe: bool = False
    """Whether it is sent out of turn. It then does not count against `CLASS_QUEUE`."""


@dataclass(eq=False, slots=True)
class Attempt:
    id: int
    sequence: RoutedSequence
    prefill: "Worker | None"
    decode: "Worker | None"
    start: int
    """The position of its first token."""
    limit: int
    """The length of output at which it ends."""
    moved_at: float
    """When it was sent, or when its first token came."""
    forks: "Collection[Attempt]" = field(default=(), repr=False)
    """All attempts that share its prefill, itself included. Empty if it is alone."""
    on_decode: bool = False
    """Whether the decode worker has sent a token."""
    local_tail: bool = False
    """Whether the decode worker was counted on to have most of the sequence cached."""
    transfer_failed: bool = False
    """Its transfer failed, and it stays open only until the prefill worker answers or is lost."""
    early: tuple[Activations | Tokens, ...] = ()
    """What the decode worker has sent ahead of the prefill worker's activations."""

    @property
    def over(self) -> bool:
        return self.id != self.sequence.current

    @property
    def workers(self) -> list["Worker"]:
        return [worker for worker in (self.prefill, self.decode) if worker]


class Worker:
    """Change `state` and the other fields that decide whether it serves through the `Fleet`."""

    def __init__(
        self,
        address: str,
        info: WorkerInfo,
        now: float,
        cache: WorkerPages,
        load_changed: "dict[Worker, None]",
    ) -> None:
        self.address = address
        self.info = info
        self.model = ModelKey.of(info)
        self.kind = self.model, info.compatibility
        self.cache = cache
        self._load_changed = load_changed
        self.state: State | Literal["connecting"] = "connecting"
        self.retired = False
        """Its address has left the DNS name that it was found under."""
        self.slow_until: float | None = None
        self.update = 0
        """The serial of the weight update that it takes part in, if any."""
        self.closing = False
        """Its turn has come: it takes the new weights once every router has let it go."""
        self.let_go = False
        """This router will send it nothing more before that update."""
        self.outdated = False
        """It has missed a weight update, and gets no requests."""
        self.held = False
        """Some worker of its model is paused, so none gets requests."""
        self.heard_at = now
        self.adapters = WorkerAdapters()
        self.adapter_problem: str | None = None
        """Why it lacks a LoRA adapter that it was sent."""
        self.resident: dict[str, int] = {}
        """`Pong.resident`, with the attempts that were sent since."""

        self.attempts: dict[int, float] = {}
        """By id, the attempts that it should be running, and when a Pong last listed each."""
        self.unproven: set[int] = set()
        """The attempts for which it has not computed a token yet."""
        self._unproven_by_class: Counter[RequestClass] = Counter()
        self.unanswered: set[int] = set()
        """The attempts that were sent after its last message."""
        self.trial: int | None = None
        """The last attempt of a suspect (see `poison`) that it was given."""
        self.trial_taken = False
        """Whether a Pong has listed that attempt. Until then, the worker may not have run it."""
        self.busy_until = 0.0
        """It has refused a suspect, and gets no other before this time."""
        self.foreign_requests = 0
        """The number of requests that it holds for other routers."""
        self.load = 0.0
        """Smoothed over about `LOAD_PONGS` Pongs."""

        self.store: StoreState | None = None
        self.has_store = False
        self._loads: dict[int, AttemptLoad] = {}
        self.queued = 0
        """The sum of `AttemptLoad.work` over its unproven attempts."""
        self.forecast = Forecast()
        self.tail_tokens = 0
        """The part of `queued` that is prompt tails, which it computes in place of a hand-off."""
        self.kv_tokens = 0
        """In use: its last Pong's figure, corrected for the attempts sent and ended since."""
        self.prefix_users: dict[Key | None, int] = {}
        """By the key of a cached prefix's last page, how many of its attempts use that prefix."""

    @property
    def ready(self) -> bool:
        return self.finishes and not self.closing and not self.outdated

    @property
    def finishes(self) -> bool:
        """Whether it takes attempts for answers that have begun under its weights."""
        return self.state == "ready" and not (self.retired or self.let_go or self.held)

    @property
    def paused(self) -> bool:
        """Whether only a pause keeps it from being ready."""
        leaving = self.retired or self.closing or self.outdated
        return self.held and self.state in ("ready", "paused") and not leaving

    @property
    def store_cost(self) -> float:
        """The time that it takes for a token that the KV store has, over the time to compute it."""
        return self.store.cost if self.store else 1.0

    @property
    def on_trial(self) -> bool:
        return self.trial in self.unproven

    @property
    def requests(self) -> int:
        return len(self.attempts) + self.foreign_requests

    @property
    def has_room(self) -> bool:
        """A decode worker queues at most one batch. The rest wait in the router, for any worker."""
        if self.on_trial:
            return False
        queue_limit = max(self.info.max_running_requests, MIN_WORKER_QUEUE)
        return self.info.role == "prefill" or len(self.unproven) < queue_limit

    def has_room_for(self, request_class: RequestClass) -> bool:
        """Even a full queue takes a few of each class, so that it can serve them evenly."""
        few = self._unproven_by_class[request_class] < CLASS_QUEUE
        return self.has_room or (few and not self.on_trial)

    @property
    def message_address(self) -> str:
        """Where other workers reach it."""
        return str(Address(self.info.advertise_host, self.info.message_port))

    def matches(self, other: "Worker") -> bool:
        return self.kind == other.kind

    def fits(self, sequence: RoutedSequence) -> bool:
        return (
            sequence.length < self.info.longest_sequence
            and sequence.most_positions <= self.info.max_model_len
            and (not sequence.adapter or sequence.adapter in self.adapters.held)
        )

    @property
    def slots_busy(self) -> bool:
        """Whether another adapter would have to wait until the requests of one have ended."""
        return sum(map(bool, self.resident.values())) >= self.adapters.slots

    def memory_for(self, length: int, shared: int) -> int:
        """What a sequence adds to `kv_tokens`, if others hold its first `shared` tokens."""
        footprint = self.info.footprint
        if not footprint or not footprint.hybrid:
            return length - shared
        return footprint.as_tokens(footprint.pages_to_decode(length) - footprint.blocks(shared))

    def is_bringing(self, key: Key, page: int) -> bool:
        """Whether one of its attempts computes or receives this page, and so keeps it in use."""
        return any(
            0 <= page - load.first_page < len(load.coming)
            and load.coming[page - load.first_page] == key
            for load in self._loads.values()
        )

    def note_load(self, pong: Pong) -> None:
        self.foreign_requests = max(0, pong.requests_active - len(pong.attempts))
        self.load += (pong.load - self.load) / LOAD_PONGS
        self.kv_tokens = max(0, pong.kv_tokens_used)
        self.resident = dict(pong.resident)
        self.forecast.note(pong.pace)
        self.store, self.has_store = pong.store, pong.has_store
        self._load_changed[self] = None

    def assign(self, attempt: Attempt, load: AttemptLoad, now: float) -> None:
        self.attempts[attempt.id] = now
        self.unproven.add(attempt.id)
        self.unanswered.add(attempt.id)
        self._loads[attempt.id] = load
        self._unproven_by_class[attempt.sequence.request_class] += not load.probe
        self.queued += load.work
        self.forecast.add(attempt.id, load.computes)
        self.tail_tokens += load.tail
        self.kv_tokens += load.memory
        if load.prefix:
            self.prefix_users[load.prefix] = self.prefix_users.get(load.prefix, 0) + 1
            self.cache.touch(load.prefix)
        self.cache.expect(attempt.id, load.coming)
        adapter = attempt.sequence.adapter
        if adapter and (adapter in self.resident or not self.slots_busy):
            self.resident[adapter] = self.resident.get(adapter, 0) + 1
        self._load_changed[self] = None

    def prove(self, attempt: Attempt) -> None:
        """The attempt has a token here or has left, so it no longer counts as queued."""
        if attempt.id in self.unproven:
            self.unproven.remove(attempt.id)
            load = self._loads[attempt.id]
            self._unproven_by_class[attempt.sequence.request_class] -= not load.probe
            self.queued -= load.work
            self.forecast.remove(attempt.id)
            self.tail_tokens -= load.tail
            self.cache.settle(attempt.id)
            self._load_changed[self] = None

    def release(self, attempt: Attempt) -> bool:
        """Take the attempt off this worker. Returns whether the worker had it."""
        if self.attempts.pop(attempt.id, None) is None:
            return False
        self.prove(attempt)
        self.unanswered.discard(attempt.id)
        load = self._loads.pop(attempt.id)
        grown = len(attempt.sequence.output) - attempt.start
        grown //= self.info.footprint.block_pages if self.info.footprint else 1
        self.kv_tokens = max(0, self.kv_tokens - load.memory - grown)
        if load.prefix and (others := self.prefix_users.pop(load.prefix) - 1):
            self.prefix_users[load.prefix] = others
        self._load_changed[self] = None
        return True
