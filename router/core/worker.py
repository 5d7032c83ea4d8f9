"""The router's view of one worker process, and of the attempts that it was given."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from common.wire.address import Address
from common.wire.info import WorkerInfo
from common.wire.messages import Pong, State
from common.wire.prefix import Key
from common.wire.request_class import RequestClass
from router.core.index import WorkerPages
from router.core.sequence import ModelKey, RoutedSequence

MIN_WORKER_QUEUE = 32
CLASS_QUEUE = 16
"""So many of each class of requests may wait on a decode worker, however long its queue is."""
LOAD_PONGS = 10


@dataclass(slots=True)
class AttemptLoad:
    """What an attempt adds to one worker's load, in tokens."""

    work: int = 0
    """To compute before its first token, or the like in time for those to move."""
    tail: int = 0
    memory: int = 0
    prefix: Key | None = None
    """The last of its pages that it is expected to find there."""
    coming: list[Key] = field(default_factory=list)
    """The pages after that, from `first_page` on."""
    first_page: int = 0
    probe: bool = False
    """It is sent out of turn, and takes none of the room that older requests wait for."""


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
    """It and the attempts that share its prefill, if any do."""
    on_decode: bool = False
    """Whether the decode worker has sent a token."""
    local_tail: bool = False
    """Whether the decode worker was counted on to have most of the sequence cached."""
    transfer_failed: bool = False
    """It is over, and waits only for the prefill worker to let it go or to be found dead."""

    @property
    def over(self) -> bool:
        return self.id != self.sequence.current

    @property
    def workers(self) -> list["Worker"]:
        return [worker for worker in (self.prefill, self.decode) if worker]


class Worker:
    """What decides whether it serves is changed through the fleet, which must know."""

    def __init__(
        self,
        address: str,
        info: WorkerInfo,
        now: float,
        cache: WorkerPages,
        reloaded: "dict[Worker, None]",
    ) -> None:
        self.address = address
        self.info = info
        self.model = ModelKey.of(info)
        self.kind = self.model, info.compatibility
        self.cache = cache
        self._reloaded = reloaded
        self.state: State | Literal["connecting"] = "connecting"
        self.retired = False
        """Its address has left the DNS name that it was found under."""
        self.slow_until: float | None = None
        self.update = 0
        """The serial of the weight update that it takes part in, if any."""
        self.closing = False
        """It will take that update once every router has let it go."""
        self.let_go = False
        self.outdated = False
        """An update has passed it by."""
        self.heard_at = now

        self.attempts: dict[int, float] = {}
        """The attempts wanted from it, each with the time when it last listed that one."""
        self.unproven: set[int] = set()
        """Those for which it has yet to compute a token."""
        self._unproven_by_class: Counter[RequestClass] = Counter()
        self.unanswered: set[int] = set()
        """Those sent since it was last heard."""
        self.trial: int | None = None
        """The last attempt of a suspect that it was given."""
        self.trial_taken = False
        """Whether it has listed that attempt, and so has neither refused it nor died before."""
        self.busy_until = 0.0
        """It gets no suspect before then, since it has refused one."""
        self.foreign_requests = 0
        """What it holds for other routers."""
        self.load = 0.0
        """Smoothed over about `LOAD_PONGS` Pongs."""

        self._shares: dict[int, AttemptLoad] = {}
        self.queued = 0
        """The work of its unproven attempts."""
        self.tail_tokens = 0
        """The part of that which spares a hand-off."""
        self.kv_tokens = 0
        """In use at its last Pong, with what has been sent and has ended since."""
        self.sharers: dict[Key | None, int] = {}
        """By cached prefix, the attempts that go on from its end."""

    @property
    def ready(self) -> bool:
        return self.finishes and not self.closing and not self.outdated

    @property
    def finishes(self) -> bool:
        """Whether it takes attempts for answers that have begun under its weights."""
        return self.state == "ready" and not self.retired and not self.let_go

    @property
    def on_trial(self) -> bool:
        return self.trial in self.unproven

    @property
    def requests(self) -> int:
        return len(self.attempts) + self.foreign_requests

    @property
    def has_room(self) -> bool:
        """A decode worker's queue is kept to a batch. The rest can go to whoever is free first."""
        if self.on_trial:
            return False
        queue_limit = max(self.info.max_running_requests, MIN_WORKER_QUEUE)
        return self.info.role == "prefill" or len(self.unproven) < queue_limit

    def has_room_for(self, request_class: RequestClass) -> bool:
        """Whatever else waits here. The worker can let only those go first that it holds."""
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
            sequence.length < self.info.kv_tokens_total
            and len(sequence.prompt) + sequence.max_new_tokens <= self.info.max_model_len
        )

    def is_bringing(self, key: Key, page: int) -> bool:
        """Whether one of its attempts came with this page of a sequence, and so still uses it."""
        return any(
            0 <= page - share.first_page < len(share.coming)
            and share.coming[page - share.first_page] == key
            for share in self._shares.values()
        )

    def note_load(self, pong: Pong) -> None:
        self.foreign_requests = max(0, pong.requests_active - len(pong.attempts))
        self.load += (pong.load - self.load) / LOAD_PONGS
        self.kv_tokens = max(0, pong.kv_tokens_used)
        self._reloaded[self] = None

    def hold(self, attempt: Attempt, share: AttemptLoad, now: float) -> None:
        self.attempts[attempt.id] = now
        self.unproven.add(attempt.id)
        self.unanswered.add(attempt.id)
        self._shares[attempt.id] = share
        self._unproven_by_class[attempt.sequence.request_class] += not share.probe
        self.queued += share.work
        self.tail_tokens += share.tail
        self.kv_tokens += share.memory
        if share.prefix:
            self.sharers[share.prefix] = self.sharers.get(share.prefix, 0) + 1
            self.cache.touch(share.prefix)
        self.cache.expect(attempt.id, share.coming)
        self._reloaded[self] = None

    def prove(self, attempt: Attempt) -> None:
        """The attempt no longer waits here."""
        if attempt.id in self.unproven:
            self.unproven.remove(attempt.id)
            share = self._shares[attempt.id]
            self._unproven_by_class[attempt.sequence.request_class] -= not share.probe
            self.queued -= share.work
            self.tail_tokens -= share.tail
            self.cache.settle(attempt.id)
            self._reloaded[self] = None

    def release(self, attempt: Attempt) -> bool:
        """Stop wanting the attempt, and tell whether it was wanted."""
        if self.attempts.pop(attempt.id, None) is None:
            return False
        self.prove(attempt)
        self.unanswered.discard(attempt.id)
        share = self._shares.pop(attempt.id)
        grown = len(attempt.sequence.output) - attempt.start
        self.kv_tokens = max(0, self.kv_tokens - share.memory - grown)
        if share.prefix and (others := self.sharers.pop(share.prefix) - 1):
            self.sharers[share.prefix] = others
        self._reloaded[self] = None
        return True
