"""Carries out reads through Mooncake, on one thread for each peer.

A peer that has frozen then holds up only its own reads. Mooncake cannot cancel, so a read is
reported as ended only when every block that was begun has ended.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from kvtransfer.mooncake import Mooncake, Status
from kvtransfer.pull import Read
from kvtransfer.ranges import Block, split_blocks

log = logging.getLogger(__name__)

IDLE_SECONDS = 60.0
"""A peer's thread ends after this long without work, since a restarted peer has a new name."""


@dataclass(eq=False)
class _Work:
    read: Read
    blocks: deque[Block]
    in_flight: int = 0
    failed: bool = False


class Reader:
    """`ended(read, ok)` is called once for each read, on a reader thread.

    `enter` runs first on each thread, and `fence` before a read is reported as ended.
    """

    def __init__(
        self,
        mooncake: Mooncake,
        ended: Callable[[Read, bool], None],
        enter: Callable[[], None] = lambda: None,
        fence: Callable[[], None] = lambda: None,
    ) -> None:
        self._mooncake, self._ended, self._enter, self._fence = mooncake, ended, enter, fence
        self._queues: dict[str, SimpleQueue[_Work]] = {}
        self._lock = threading.Lock()

    def start(self, read: Read) -> None:
        work = _Work(read, deque(split_blocks(read.blocks, self._mooncake.pacing.block_bytes)))
        with self._lock:
            if read.segment not in self._queues:
                self._queues[read.segment] = SimpleQueue()
                threading.Thread(target=self._serve, args=[read.segment], daemon=True).start()
            self._queues[read.segment].put(work)

    def _serve(self, segment: str) -> None:
        self._enter()
        queue, reachable = self._queues[segment], False
        while True:
            try:
                work = queue.get(timeout=IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if queue.empty():
                        del self._queues[segment]
                        return
                continue
            # A first read from a frozen peer holds a lock that stalls all peers; a probe does not.
            reachable = reachable or (not work.read.cancelled and self._mooncake.answers(segment))
            if reachable:
                reachable = self._drain(deque([work]), queue)
            else:
                self._ended(work.read, False)

    def _drain(self, waiting: deque[_Work], queue: SimpleQueue[_Work]) -> bool:
        """Work until nothing is waiting or in flight. Returns whether every block arrived."""
        pacing, all_well = self._mooncake.pacing, True
        tickets: dict[int, _Work] = {}
        while waiting or tickets:
            while waiting and len(tickets) < pacing.reads_in_flight:
                work = waiting[0]
                if not self._begin_block(work, tickets):
                    waiting.popleft()
                    self._report_if_over(work)
            time.sleep(pacing.poll_seconds)
            all_well &= self._poll(tickets, waiting)
            while not queue.empty():
                waiting.append(queue.get())
        return all_well

    def _begin_block(self, work: _Work, tickets: dict[int, _Work]) -> bool:
        if not work.blocks:
            return False
        read, ticket = work.read, None
        if not work.failed and not read.cancelled:
            source, destination, length = work.blocks.popleft()
            ticket = self._mooncake.begin_read(
                read.segment, read.base + source, destination, length
            )
        if ticket is None:
            work.failed = True
            return False
        tickets[ticket] = work
        work.in_flight += 1
        return True

    def _poll(self, tickets: dict[int, _Work], waiting: deque[_Work]) -> bool:
        all_well = True
        for ticket, work in list(tickets.items()):
            status = self._mooncake.status(ticket)
            if status == Status.PENDING:
                continue
            del tickets[ticket]
            if status == Status.DONE:
                work.read.bytes_arrived = True
            else:
                work.failed, all_well = True, False
            if status == Status.ABANDONED:
                log.error(
                    "a read from %s may never end; its pages stay out of use", work.read.segment
                )
                continue
            work.in_flight -= 1
            if not waiting or waiting[0] is not work:
                self._report_if_over(work)
        return all_well

    def _report_if_over(self, work: _Work) -> None:
        if not work.in_flight:
            self._fence()
            self._ended(work.read, not work.failed)
