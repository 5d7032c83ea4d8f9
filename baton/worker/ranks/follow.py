"""A tensor-parallel rank other than the first. It repeats that one's steps, reads and copies."""

import time
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from fastapi import HTTPException, Response
from fastapi.responses import JSONResponse
from msgspec import msgpack

from baton.worker.ranks.orders import (
    Arriving,
    CancelRead,
    CopyPages,
    Ended,
    Launch,
    Leave,
    ReadPages,
    RunJob,
    reach,
)
from baton.worker.ranks.rank import Rank
from common.distributed.group import BEAT_SECONDS, RankGroup
from common.kvcache.host import Copy
from common.runner.runner import Outcome
from common.settings import WorkerSettings
from common.weight_update.rank import RankUpdate
from common.wire.address import Address
from common.wire.messages import RankPool
from common.worker.http import WorkerHttp
from kvtransfer.handoff import Read


class Probes(WorkerHttp):
    """/health and /ready on a host other than the first. A fault ends it, so it is never sick."""

    def __init__(self, address: Address) -> None:
        super().__init__(None, None)
        self.is_ready = False
        self.start(address)

    async def ready(self) -> Response:
        if not self.is_ready:
            raise HTTPException(503, "starting")
        return JSONResponse({"status": "ready"})


class Follower:
    def __init__(self, settings: WorkerSettings, group: RankGroup, rank: Rank) -> None:
        group.exchange(rank.pool, RankPool)
        self._group, self._rank, self._jobs = group, rank, RankUpdate(rank.loaded, settings).jobs
        self._link, self._runner = group.links[0].steps, rank.loaded.runner
        self._outcomes: SimpleQueue[Outcome] = SimpleQueue()
        self._reads: dict[int, Read] = {}
        group.on(ReadPages, self._read)
        group.on(CancelRead, self._cancel)
        group.on_beat(self._report_progress)
        if settings.host_cache_gb:
            self._memory = rank.host_memory(settings.host_cache_gb, self._copied)
            group.on(CopyPages, self._copy)

    def serve(self) -> NoReturn:
        """`RankGroup` ends the process, when the first rank has drained or any has failed."""
        for work in self._obey, self._report_steps:
            self._group.run_in_thread(work)
        while True:  # Signal handlers run on this thread, so it must not wait in a collective.
            time.sleep(BEAT_SECONDS)

    def drain(self) -> None:
        """Ask the first rank to drain the worker. Safe in a signal handler."""
        self._group.run_in_thread(self._group.tell, Leave())

    def _obey(self) -> None:
        decode = msgpack.Decoder(Launch | RunJob).decode
        self._runner.enter_thread()
        while True:
            match decode(self._link.receive()):
                case Launch(step):
                    self._runner.launch(step, self._outcomes.put)
                case RunJob(task, name):
                    self._group.tell(Ended(task, self._run_job(name, self._link.receive())))

    def _report_steps(self) -> None:
        self._runner.enter_thread()
        while True:
            self._link.send(msgpack.encode(reach(self._outcomes.get()())))

    def _run_job(self, name: str, payload: bytes) -> str | None:
        try:
            self._jobs[name](payload)
        except ValueError as error:
            return str(error)
        return None

    def _read(self, first: int, order: ReadPages) -> None:
        def ended(read: Read, ok: bool) -> None:
            del self._reads[order.task]
            self._group.tell(Ended(order.task, None if ok else "failed"))

        read = self._reads[order.task] = Read(order.pools, order.blocks)
        self._rank.resharder.start(read, ended)

    def _cancel(self, first: int, order: CancelRead) -> None:
        if read := self._reads.get(order.task):
            read.cancelled = True

    def _report_progress(self) -> None:
        moving = {task: read for task, read in list(self._reads.items()) if read.bytes_arrived}
        for read in moving.values():
            read.bytes_arrived = False
        if moving:
            self._group.tell(Arriving(list(moving)))

    def _copy(self, first: int, order: CopyPages) -> None:
        done = partial(self._group.tell, Ended(order.task, None))
        self._memory.start(Copy(order.pages, order.slots, order.to_host, done))

    def _copied(self, copy: Copy, error: BaseException | None) -> None:
        if error:
            self._group.fail("a copy of KV pages failed")
        copy.done()
