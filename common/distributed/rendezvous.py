"""How a worker's ranks connect to rank 0, which admits those with its key and its settings."""

import logging
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from itertools import count
from multiprocessing.connection import Connection
from typing import NamedTuple

import msgspec
from msgspec import msgpack

from common.wire.address import Address
from common.wire.proof import Proof, ProvenListener, WrongKey

RETRY_SECONDS = 0.25
REMINDER_SECONDS = 30.0

Terms = Mapping[str, str]
"""By name, what must be equal on all ranks."""

log = logging.getLogger(__name__)


class RankLink:
    """An ordered connection for bytes. Any thread may send, and one at a time may receive.

    No frame may be lost, and a broken link ends the worker, so ZeroMQ's reconnecting would not do.
    The `Connection` is private because its own `send` and `recv` use pickle.
    """

    def __init__(self, proven: socket.socket) -> None:
        proven.setblocking(True)
        self._connection, self._sending = Connection(proven.detach()), threading.Lock()

    def send(self, frame: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(frame)

    def receive(self) -> bytes:
        """Like `send`, it raises OSError once the link is broken."""
        try:
            return self._connection.recv_bytes()
        except EOFError:
            raise ConnectionError("the connection was closed") from None


class Links(NamedTuple):
    """Between rank 0 and another. There are two, so that no signal waits behind a step."""

    steps: RankLink
    signals: RankLink


class _Hello(msgspec.Struct):
    rank: int
    link: str
    terms: dict[str, str]


def disagreement(first: Terms, other: Terms, rank: int) -> str | None:
    differing = [
        f"{name} is {first.get(name)} and {other.get(name)}"
        for name in sorted({*first, *other})
        if first.get(name) != other.get(name)
    ]
    if not differing:
        return None
    return f"ranks 0 and {rank} differ ({'; '.join(differing)}): start every host alike"


def admit(listener: socket.socket, key: bytes, size: int, terms: Terms) -> dict[int, Links]:
    """Waits for ever, since another host may still be starting."""
    joined: dict[tuple[int, str], RankLink] = {}
    with closing(ProvenListener(listener, Proof(key, "ranks"))) as proven:
        while missing := [rank for rank in range(1, size) if (rank, "signals") not in joined]:
            if not (connection := proven.accept(REMINDER_SECONDS)):
                log.info("still waiting for ranks %s", ", ".join(map(str, missing)))
                continue
            try:
                hello = msgpack.decode((link := RankLink(connection)).receive(), type=_Hello)
            except (OSError, msgspec.DecodeError):  # It has ended, and may start again.
                continue
            refusal = disagreement(terms, hello.terms, hello.rank)
            if not refusal and (hello.rank, hello.link) in joined:
                refusal = f"rank {hello.rank} came twice: give each host a --node-rank of its own"
            link.send((refusal or "").encode())
            if refusal:
                raise ValueError(refusal)
            joined[hello.rank, hello.link] = link
    return {rank: Links(joined[rank, "steps"], joined[rank, "signals"]) for rank in range(1, size)}


def join(first: Address, key: bytes, rank: int, terms: Terms) -> Links:
    def open_link(name: str) -> RankLink:
        link = _connect(first, key)
        link.send(msgpack.encode(_Hello(rank, name, dict(terms))))
        if refusal := link.receive():
            raise ValueError(refusal.decode())
        return link

    return Links(open_link("steps"), open_link("signals"))


def _connect(first: Address, key: bytes) -> RankLink:
    """Retries for ever, since host 0 may not be up yet, or its name may not resolve."""
    attempts = count()
    while True:
        try:
            return RankLink(Proof(key, "ranks").connect(first))
        except WrongKey:
            raise ValueError(
                f"{first} has another cluster secret, or is not a worker's --dist-init-addr: "
                "give every host the same --secret-file"
            ) from None
        except OSError as error:
            if next(attempts) % round(REMINDER_SECONDS / RETRY_SECONDS) == 0:
                log.info("waiting for host 0 at %s: %s", first, error)
            time.sleep(RETRY_SECONDS)
