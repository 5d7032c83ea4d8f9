"""The first rank's side of tensor parallelism.

Every step, read, copy and job is done on all ranks, and has ended only when it has on all. So the
engine reuses, offers or caches a page only when every rank has finished with it.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count

from msgspec import msgpack

from baton.worker.ranks.orders import (
    STEP_END,
    Arriving,
    CancelRead,
    CopyPages,
    Ended,
    Launch,
    ReadPages,
    RunJob,
    reach,
)
from baton.worker.ranks.rank import Rank
from common.distributed.group import RankGroup
from common.kvcache.host import Copy
from common.runner.runner import Outcome
from common.step import LayersDone, Step, StepResult
from common.wire.messages import RankPool
from kvtransfer.handoff import Read

Jobs = Mapping[str, Callable[[bytes], None]]


@dataclass(eq=False)
class _Task:
    ranks: int
    """On how many ranks it has not ended."""
    ended: Callable[[str | None], None]
    """Takes the first problem that a rank had, if any."""
    problem: str | None = None


class Lead:
    """In a worker of one rank, it just passes each call on to that rank."""

    def __init__(self, group: RankGroup, rank: Rank) -> None:
        self._group, self._rank = group, rank
        self.pools = tuple(group.exchange(rank.pool, RankPool))
        """By rank."""
        self._links = [links.steps for links in group.links.values()]
        self._reached = [0] * len(self._links)
        """By link, how many layers of the oldest running step that rank has finished."""
        self._tasks: dict[int, _Task] = {}
        self._reads: dict[int, Read] = {}
        self._numbers, self._lock = count(), threading.Lock()
        self._encode = msgpack.Encoder().encode
        group.on(Ended, self._ended_on)
        group.on(Arriving, self._arriving)
        group.on_beat(self._pass_on_cancels)

    def launch(self, step: Step, expect: Callable[[Outcome], None]) -> None:
        runner = self._rank.loaded.runner
        if not self._links:
            return runner.launch(step, expect)
        self._send(self._encode(Launch.of(step)))
        runner.launch(step, lambda outcome: expect(partial(self._await_all, outcome)))

    def read(self, read: Read, ended: Callable[[Read, bool], None]) -> None:
        if not self._links:
            return self._rank.resharder.start(read, ended)

        def finish(problem: str | None) -> None:
            del self._reads[task]
            ended(read, problem is None)

        task = self._open(finish)
        self._group.tell(ReadPages(task, read.pools, read.blocks))
        self._reads[task] = read
        self._rank.resharder.start(read, lambda _, ok: self._end(task, None if ok else "failed"))

    def host_tier(
        self, gigabytes: float, ended: Callable[[Copy, bool], None]
    ) -> tuple[int, Callable[[Copy], None]]:
        """Allocate the host tier. Returns its number of slots, and a function to start a copy."""
        tasks: dict[int, int] = {}

        def copied(copy: Copy, error: BaseException | None) -> None:
            self._end(tasks.pop(id(copy)), repr(error) if error else None)

        def start(copy: Copy) -> None:
            task = tasks[id(copy)] = self._open(lambda problem: ended(copy, problem is None))
            self._group.tell(CopyPages(task, copy.pages, copy.slots, copy.to_host))
            memory.start(copy)

        memory = self._rank.host_memory(gigabytes, copied)
        return len(memory.slots), start

    def run_job(self, jobs: Jobs, name: str, payload: bytes) -> None:
        """On the thread that launches steps, so that it comes after the same step on all ranks."""
        outcome: Future[str | None] = Future()
        task = self._open(outcome.set_result)
        self._send(self._encode(RunJob(task, name)))
        self._send(payload)
        try:
            jobs[name](payload)
        finally:
            self._end(task, None)
            problem = outcome.result()
        if problem is not None:
            raise ValueError(problem)

    def _send(self, frame: bytes) -> None:
        for link in self._links:
            link.send(frame)

    def _await_all(self, outcome: Outcome) -> LayersDone | StepResult:
        event = outcome()
        for at, link in enumerate(self._links):
            while self._reached[at] < reach(event):
                self._reached[at] = msgpack.decode(link.receive(), type=int)
            if reach(event) == STEP_END:
                self._reached[at] = 0
        return event

    def _open(self, ended: Callable[[str | None], None]) -> int:
        with self._lock:
            self._tasks[number := next(self._numbers)] = _Task(self._group.size, ended)
        return number

    def _end(self, number: int, problem: str | None) -> None:
        with self._lock:
            task = self._tasks[number]
            task.ranks, task.problem = task.ranks - 1, task.problem or problem
            if task.ranks:
                return
            del self._tasks[number]
        task.ended(task.problem)

    def _ended_on(self, rank: int, ended: Ended) -> None:
        self._end(ended.task, None if ended.problem is None else f"rank {rank}: {ended.problem}")

    def _arriving(self, rank: int, arriving: Arriving) -> None:
        for task in arriving.tasks:
            if read := self._reads.get(task):
                read.bytes_arrived = True

    def _pass_on_cancels(self) -> None:
        for task, read in list(self._reads.items()):
            if read.cancelled:
                self._group.tell(CancelRead(task))
