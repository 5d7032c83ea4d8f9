"""Connects the dispatcher to the world: feeds it messages and the time, and does what it asks."""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from random import Random
from typing import Protocol

import msgspec
import zmq

from common.telemetry.logs import about
from common.telemetry.spans import Parent, Tracer
from common.wire.address import Address
from common.wire.info import WorkerInfo
from common.wire.local import endpoint
from common.wire.messages import FinishReason, ListCache, Logprobs, Pong, ToRouter
from common.wire.secret import Secret
from common.wire.sockets import dealer, has_message
from router.cluster.outbox import Outbox
from router.cluster.tracing import AttemptTracer
from router.core.actions import (
    Abort,
    AbortAll,
    AbortReason,
    Action,
    Disconnect,
    Emit,
    Incident,
    Planned,
    Replanned,
    Send,
)
from router.core.dispatcher import Dispatcher, DispatchSettings
from router.core.keys import SLICE_TOKENS
from router.core.sequence import RoutedSequence
from router.metrics import Metrics

TICK_SECONDS = 0.1
_FRAMES_PER_TURN = 16
"""A backlog is read in turns, so that requests and other workers are served in between."""
_LINGER_MS = 200
"""How long a closed link keeps sending, so that a frozen worker finds its Cancels when it wakes."""

log = logging.getLogger(__name__)


class Listener(Protocol):
    def on_token(
        self, token: int | None, logprobs: Logprobs | None, finish: FinishReason | None
    ) -> bool:
        """Take the next token without blocking, and tell whether more are wanted."""

    def on_abort(self, reason: AbortReason, detail: str) -> None: ...


class Driver:
    def __init__(
        self,
        settings: DispatchSettings,
        secret: Secret | None,
        metrics: Metrics,
        tracer: Tracer | None,
        outbox: Outbox,
        socket_dir: Path | None = None,
    ) -> None:
        self._core = Dispatcher(settings, Random(), time.monotonic())
        self.fleet = self._core.fleet
        self.last_token_at = -math.inf
        self._secret, self._socket_dir = secret, socket_dir
        self._metrics, self._outbox = metrics, outbox
        self._tracing = AttemptTracer(metrics, tracer)
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 16_384)  # Each link takes three sockets.
        self._links: dict[str, Link] = {}
        self._listeners: dict[RoutedSequence, Listener] = {}
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToRouter).decode
        self._garbled: set[str] = set()

    async def run(self) -> None:
        concerns: set[str] = set()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._core.tick(time.monotonic())
            self._run_actions()
            self._metrics.queued.set(len(self._core.queue))
            self._metrics.index_pages.set(self._core.index.pages)
            for role in ("prefill", "decode"):
                self._metrics.workers.labels(role).set(len(self.fleet.serving(role)))
            reported, concerns = concerns, self.fleet.concerns()
            for concern in sorted(concerns - reported):
                log.error("%s", concern)

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
        self._context.term()

    async def hash_prompts(self, sequences: list[RoutedSequence]) -> None:
        """Compute the keys that routing will want, and let other streams run in between.

        A thread would not help, since hashing page by page holds the interpreter's lock.
        """
        if sum(len(sequence.prompt) for sequence in sequences) <= SLICE_TOKENS:
            return  # Routing hashes so few as it goes.
        hashed = 0
        for sequence in sequences:
            for space in self._core.queue.key_spaces(sequence):
                for tokens in sequence.keys.compute(space):
                    hashed += tokens
                    if hashed >= SLICE_TOKENS:
                        hashed = 0
                        await asyncio.sleep(0)

    def submit_all(
        self, listeners: Mapping[RoutedSequence, Listener], parent: Parent | None
    ) -> None:
        """Choices that are submitted together share one prefill."""
        self._listeners.update(listeners)
        batch = list(listeners) if len(listeners) > 1 else []
        for sequence in listeners:
            sequence.batch = batch
            self._tracing.begin(sequence, parent)
            self._core.submit(sequence)
        self._run_actions()

    def cancel(self, sequence: RoutedSequence) -> None:
        if self._listeners.pop(sequence, None):
            self._tracing.end(sequence)
            self._core.end(sequence)
            self._run_actions()

    def connect(self, address: Address, info: WorkerInfo) -> None:
        name = str(address)
        self._links[name] = Link(
            self._context,
            Address(address.host, info.message_port),
            self._secret,
            self._socket_dir,
            on_frames=partial(self._on_frames, name),
            on_disconnect=partial(self._on_disconnect, name),
        )
        self._core.join(name, info)
        self._run_actions()

    def _on_disconnect(self, address: str) -> None:
        self._core.disconnected(address)
        self._run_actions()

    def _on_frames(self, address: str, frames: list[bytes]) -> None:
        with self._outbox.holding() if len(frames) > 1 else contextlib.nullcontext():
            for frame in frames:
                if address in self._links:  # An earlier frame may have ended the link.
                    self._on_frame(address, frame)

    def _on_frame(self, address: str, frame: bytes) -> None:
        try:
            message = self._decode(frame)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._metrics.incidents.labels("malformed_message").inc()
            if address not in self._garbled:
                self._garbled.add(address)
                log.warning("worker %s sent a malformed message: %r", address, str(error)[:200])
            return
        if isinstance(message, Pong):
            worker = self.fleet.workers[address]
            if message.state not in (worker.state, "sick"):
                log.info("%s worker %s is %s", worker.info.role, address, message.state)
        self._core.receive(address, message)
        self._run_actions()

    def _run_actions(self) -> None:
        listeners = self._listeners
        tokens = vectors = 0
        while actions := self._core.take_actions():
            for action in actions:
                if not isinstance(action, Emit):
                    self._perform(action)
                elif listener := listeners.get(action.sequence):
                    tokens += action.token is not None
                    if action.logprobs and action.logprobs.vector:
                        vectors += 1
                    if not listener.on_token(action.token, action.logprobs, action.finish):
                        del listeners[action.sequence]
                        self._tracing.end(action.sequence)
                        self._core.end(action.sequence)
        if tokens:
            self._metrics.output_tokens.inc(tokens - vectors)
            self.last_token_at = time.monotonic()

    def _perform(self, action: Action) -> None:
        match action:
            case Send(address, message):
                if link := self._links.get(address):
                    link.send(self._encode(message))
                if isinstance(message, ListCache):
                    self._metrics.index_repairs.inc()
            case Planned(route, attempts):
                self._metrics.attempts.labels(route).inc()
                for attempt in attempts:
                    self._tracing.planned(attempt, route)
            case Replanned(cause, attempt):
                if cause == "uncached":
                    self._metrics.tails_refused.inc()
                elif cause not in ("preempted", "paused"):  # Those are no faults.
                    self._metrics.failovers.labels(cause).inc()
                self._tracing.replanned(attempt, cause)
            case Abort(sequence, reason, detail):
                self._tracing.end(sequence, reason)
                if listener := self._listeners.pop(sequence, None):
                    listener.on_abort(reason, detail)
            case AbortAll(name):
                for sequence in [s for s in self._listeners if s.model.name == name]:
                    self._core.end(sequence)
                    self._perform(Abort(sequence, "aborted", "generation was paused"))
            case Disconnect(address):
                self._links.pop(address).close()
                self._garbled.discard(address)
            case Incident(kind, detail, sequence):
                self._metrics.incidents.labels(kind).inc()
                origin = sequence.origin if sequence else None
                extra = about(origin.request_id, origin.trace_id) if origin else None
                log.warning("%s", detail, extra=extra)


class Link:
    """The ZeroMQ connection to one worker, read straight from the event loop's callbacks."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: Address,
        secret: Secret | None,
        socket_dir: Path | None,
        on_frames: Callable[[list[bytes]], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_frames, self._on_disconnect = on_frames, on_disconnect
        self._next_read: asyncio.Handle | None = None
        self._disconnected = False
        self._socket = dealer(context, address, secret)
        # The default name is made from a descriptor, which may be reused before the name is free.
        name = f"inproc://monitor-{uuid.uuid4()}"
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, name)
        self._socket.connect(endpoint(address, socket_dir))
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._loop.add_reader(self._monitor.fileno(), self._watch)
        self._loop.call_soon(self._watch)

    def send(self, frame: bytes) -> None:
        with contextlib.suppress(zmq.Again):  # The heartbeats make up for a dropped message.
            self._socket.send(frame, zmq.NOBLOCK)
        # ZeroMQ's descriptor is edge-triggered, and sending may have consumed an edge.
        self._read_soon()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_reader(self._monitor.fileno())
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(_LINGER_MS)

    def _read_soon(self) -> None:
        if self._next_read is None:
            self._next_read = self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._next_read = None
        if frames := _take(self._socket):
            self._on_frames(frames)
        if len(frames) == _FRAMES_PER_TURN:
            self._read_soon()
        elif self._disconnected and not self._socket.closed:
            self._on_disconnect()  # Only now, when all earlier messages have been read.

    def _watch(self) -> None:
        while _take(self._monitor):
            self._disconnected = True
            self._read_soon()


def _take(socket: zmq.Socket[bytes]) -> list[bytes]:
    """The frames that have come, as many as one turn takes."""
    frames: list[bytes] = []
    while not socket.closed and len(frames) < _FRAMES_PER_TURN and has_message(socket):
        frames.append(socket.recv(zmq.NOBLOCK))
    return frames
