"""A rank's way to the KV store: Mooncake's client in a child process, on memory that both share.

That client can block for a minute or crash, it cannot cancel, and a read that it reports as failed
may still write. So any job that fails or is late ends the child, and is reported only once the
child is gone and can write no more. Then another child is started.
"""

import logging
import mmap
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Literal

import msgspec
from msgspec import msgpack

from common.telemetry.logs import LogFormat, LogLevel
from common.wire.address import Address
from common.wire.proof import receive_exactly
from kvtransfer.gate import Access

JOB_SECONDS = 5.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 30.0
"""Before the next child. The pause doubles, and starts over after one that ran for the longest."""
LANES = {"find": 0, "load": 1, "save": 2, "remove": 2, "clear": 2}
"""Each lane does its jobs in order. So a lookup waits for no pages, and a load for no upload."""

log = logging.getLogger(__name__)


class ClientSettings(msgspec.Struct, frozen=True):
    store: Address
    access: Access
    nics: str | None = None
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"


class Request(msgspec.Struct, frozen=True):
    kind: Literal["find", "load", "save", "remove", "clear"]
    prefix: str
    """A page's name in the store is this and its key."""
    keys: list[bytes]
    slots: list[int]
    page_bytes: int


class Reply(msgspec.Struct, frozen=True):
    held: list[bool]
    room: int
    """How many bytes the store can hold."""
    instance: int


Replied = Callable[[Reply | None], None]


class StoreClient:
    """Pages move between the store and `memory`, which has `size` bytes. No call here blocks.

    `command` runs the module `kvtransfer.store.child`.
    """

    def __init__(self, command: Sequence[str], settings: ClientSettings, size: int) -> None:
        self._command, self._settings = command, settings
        self._env = dict(os.environ)  # Before the worker sets Mooncake's for its own transport.
        self._file = os.memfd_create("baton-host-cache")
        os.ftruncate(self._file, size)
        self.memory = mmap.mmap(self._file, size)
        self._child: _Child | None = None
        self._closed = False
        self._queues = [SimpleQueue[tuple[Request, Replied]]() for _ in set(LANES.values())]
        threading.Thread(target=self._keep_child, daemon=True).start()
        for lane in range(len(self._queues)):
            threading.Thread(target=self._serve, args=[lane], daemon=True).start()

    def start(self, request: Request, ended: Replied) -> None:
        """`ended` is called on another thread, with None if the job has failed."""
        self._queues[LANES[request.kind]].put((request, ended))

    def close(self) -> None:
        """A worker need not call this, since the child ends with it."""
        self._closed = True
        if child := self._child:
            child.process.kill()

    def _serve(self, lane: int) -> None:
        while True:
            request, ended = self._queues[lane].get()
            child = self._child
            ended(child.ask(lane, request) if child and child.joined else None)

    def _keep_child(self) -> None:
        pause = FIRST_PAUSE
        while not self._closed:
            began = time.monotonic()
            try:
                self._run_child()
            except OSError as error:
                log.warning("cannot start the KV store's client: %s", error)
            pause = FIRST_PAUSE if time.monotonic() - began > LONGEST_PAUSE else pause
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _run_child(self) -> None:
        self._child = child = _Child(self._command, self._env, self._file, len(self._queues))
        child.join(self._settings)
        if child.joined:
            address = self._settings.store
            log.info("using the KV store at %s", address)
            child.process.wait()
            log.warning("lost the KV store at %s: prompts are computed until it is back", address)


class _Child:
    def __init__(
        self, command: Sequence[str], env: dict[str, str], memory: int, lanes: int
    ) -> None:
        pairs = [socket.socketpair() for _ in range(lanes)]
        self.joined = False
        self._lanes = [ours for ours, _ in pairs]
        files = [memory, *(theirs.fileno() for _, theirs in pairs)]
        try:
            self.process = subprocess.Popen(
                [*command, *map(str, files)], stdin=subprocess.DEVNULL, env=env, pass_fds=files
            )
        finally:
            for _, theirs in pairs:
                theirs.close()

    def __del__(self) -> None:
        """Only now is no thread using them."""
        for lane in self._lanes:
            lane.close()

    def join(self, settings: ClientSettings) -> None:
        """Waits for as long as the store is away."""
        self.joined = self._exchange(0, msgpack.encode(settings), None) is not None

    def ask(self, lane: int, request: Request) -> Reply | None:
        frame = self._exchange(lane, msgpack.encode(request), JOB_SECONDS)
        return None if frame is None else msgpack.decode(frame, type=Reply)

    def _exchange(self, lane: int, frame: bytes, timeout: float | None) -> bytes | None:
        connection = self._lanes[lane]
        try:
            connection.settimeout(timeout)
            send_frame(connection, frame)
            return receive_frame(connection)
        except OSError:
            self.process.kill()
            self.process.wait()
            return None


def send_frame(connection: socket.socket, frame: bytes) -> None:
    connection.sendall(len(frame).to_bytes(4) + frame)


def receive_frame(connection: socket.socket) -> bytes:
    return receive_exactly(connection, int.from_bytes(receive_exactly(connection, 4)))
