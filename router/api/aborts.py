"""SGLang's /abort_request, which ends other requests. They answer with what they have so far."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from router.api.answers import Answer
from router.api.request.schema import Name
from router.cluster.driver import Driver
from router.errors import BadField, Unavailable

SPARE_ABORTS = 1024
"""Aborts are kept for requests that are still being read or tokenized: one for each that may be
open, and so many more."""
MOST_ABORTS = 1 << 17
"""An offline engine has no limit on its requests."""
_LARGEST_MESSAGE = 1 << 16


class AbortRequest(msgspec.Struct):
    rid: Name | None = None
    abort_all: bool | None = None


class _Order(msgspec.Struct):
    rid: str | None
    """None means every request."""
    given_at: float
    """On the monotonic clock, which processes share. Requests that arrive later are spared."""


@dataclass(frozen=True)
class Mailboxes:
    """A router process's sockets for aborts, since any other process may hold the request."""

    own: socket.socket
    others: list[socket.socket]

    @classmethod
    def for_each(cls, processes: int) -> list["Mailboxes"]:
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        pairs = [socket.socketpair(type=kind) for _ in range(processes)]
        return [cls(own, [to for its, to in pairs if its is not own]) for own, _ in pairs]


class Aborts:
    def __init__(self, driver: Driver, mailboxes: Mailboxes | None, max_requests: int) -> None:
        self._driver = driver
        self._others = mailboxes.others if mailboxes else []
        self._arrivals: dict[Answer, float] = {}
        self._recent: deque[_Order] = deque(maxlen=min(max_requests + SPARE_ABORTS, MOST_ABORTS))
        if mailboxes:
            asyncio.get_running_loop().add_reader(mailboxes.own, self._receive, mailboxes.own)

    @property
    def running(self) -> Collection[Answer]:
        return self._arrivals

    def watch(self, answer: Answer, arrived: float) -> None:
        """From now until `forget`. Aborts that came while it was prepared apply at once."""
        self._arrivals[answer] = arrived
        for order in reversed(self._recent):
            if order.given_at < arrived:
                break
            self._carry_out(order, answer)

    def forget(self, answer: Answer) -> None:
        self._arrivals.pop(answer, None)

    def abort(self, request: AbortRequest) -> None:
        if not request.rid and not request.abort_all:
            raise BadField("rid", "give a request's rid, or abort_all")
        order = _Order(None if request.abort_all else request.rid, time.monotonic())
        self._obey(order)
        try:
            for other in self._others:
                other.send(msgspec.msgpack.encode(order))
        except OSError:
            raise Unavailable("another process of the router is busy: send it again") from None

    def _receive(self, own: socket.socket) -> None:
        self._obey(msgspec.msgpack.decode(own.recv(_LARGEST_MESSAGE), type=_Order))

    def _obey(self, order: _Order) -> None:
        self._recent.append(order)
        for answer, arrived in list(self._arrivals.items()):
            if arrived <= order.given_at:
                self._carry_out(order, answer)

    def _carry_out(self, order: _Order, answer: Answer) -> None:
        # Last first, or each cancellation would make room for a queued choice to start.
        for choice in reversed(answer.choices):
            if order.rid in (None, choice.sequence.origin.request_id, *answer.ids_of(choice)):
                self._driver.cancel(choice.sequence)
                choice.end_early()
