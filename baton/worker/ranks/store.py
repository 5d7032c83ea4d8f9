"""Each rank keeps its own part of a page in the KV store. A page is there only if every part is."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

from baton.up.process import module_command
from baton.worker.ranks.start import Assignment
from common.distributed.group import RankGroup, Signal
from common.kvcache.prefix import HostTier
from common.kvcache.spec import CacheLayout
from common.kvcache.store import StoreAnswer, StoreEnded, StoreJob, StoreTier
from common.runner.memory_limit import available_bytes
from common.wire.address import Address
from common.wire.info import Compatibility, short_digest
from kvtransfer.store.client import ClientSettings, Replied, Reply, Request, StoreClient
from kvtransfer.store.pages import MOST_PAGES

BATCH_BYTES = 128 << 20


class StoreTask(Signal, frozen=True):
    number: int
    job: StoreJob


class StoreTaskEnded(Signal, frozen=True):
    number: int
    reply: Reply | None


def with_host_cache(assignment: Assignment, device: str) -> Assignment:
    """With the default that a KV store needs."""
    given = assignment.settings
    if not given.kv_store or given.host_cache_gb:
        return assignment
    gigabytes = given.host_cache_on(device == "cuda")
    if gigabytes > (available := available_bytes() / 1e9):
        raise ValueError(
            f"with a KV store the host cache takes {gigabytes:g} GB, and {available:.3g} are "
            "available: give the worker more memory, or a smaller --host-cache-gb"
        )
    return replace(assignment, settings=replace(given, host_cache_gb=gigabytes))


def open_store(assignment: Assignment) -> StoreClient | None:
    """Before the model loads, so that the client has joined by the first request."""
    own = assignment.own_settings
    if not own.kv_store:
        return None
    store, logs = Address.parse(own.kv_store), (own.log_level, own.log_format)
    settings = ClientSettings(store, assignment.access, own.ib_device, *logs)
    size = max(1, int(own.host_cache_gb * 1e9))
    return StoreClient(module_command("kvtransfer.store.child"), settings, size)


def follow_store(group: RankGroup, client: StoreClient, layout: CacheLayout) -> None:
    """On any rank but the first."""

    def run(first: int, task: StoreTask) -> None:
        _start(client, layout, task.job, lambda it: group.tell(StoreTaskEnded(task.number, it)))

    group.on(StoreTask, run)


class StoreLead:
    """The first rank's side. `layouts` are those of all ranks, and `post` is the engine loop's."""

    def __init__(
        self,
        group: RankGroup,
        client: StoreClient,
        layouts: list[CacheLayout],
        post: Callable[[Callable[[float], None]], None],
    ) -> None:
        self._group, self._client, self._layouts, self._post = group, client, layouts, post
        self._parts = {part_name(layout): layout.page_bytes for layout in layouts}
        """With MLA, or more ranks than heads, several ranks have the same part."""
        self._open: dict[int, tuple[list[Reply | None], StoreEnded]] = {}
        self._numbers, self._lock = count(), threading.Lock()
        group.on(StoreTaskEnded, lambda rank, ended: self._end(ended.number, ended.reply))

    def make_tier(self, host: HostTier, weights: Compatibility, always: bool) -> StoreTier:
        batch = min(MOST_PAGES, BATCH_BYTES // max(self._parts.values()))
        layout = short_digest(repr(sorted(self._parts)).encode())
        tier = StoreTier(host, layout, batch, self._start, always)
        tier.set_weights(weights)
        return tier

    def _start(self, job: StoreJob, ended: StoreEnded) -> None:
        self._open[number := next(self._numbers)] = [], ended
        self._group.tell(StoreTask(number, job))
        _start(self._client, self._layouts[0], job, partial(self._end, number))

    def _end(self, number: int, reply: Reply | None) -> None:
        with self._lock:
            replies, ended = self._open[number]
            replies.append(reply)
            if len(replies) < self._group.size:
                return
            del self._open[number]
        answer, good = None, [each for each in replies if each]
        if len(good) == len(replies):
            held = [all(parts) for parts in zip(*(each.held for each in good), strict=True)]
            answer = StoreAnswer(held, good[0].room // sum(self._parts.values()), good[0].instance)
        self._post(partial(ended, answer))


def _start(client: StoreClient, layout: CacheLayout, job: StoreJob, ended: Replied) -> None:
    prefix = f"{job.space}/{part_name(layout)}/"
    client.start(Request(job.kind, prefix, job.keys, job.slots, layout.page_bytes), ended)


def part_name(layout: CacheLayout) -> str:
    """Stands for which layers and heads a rank's pages hold in each group, and where."""
    return short_digest(repr((layout.spec, layout.page_bytes, layout.regions)).encode())
