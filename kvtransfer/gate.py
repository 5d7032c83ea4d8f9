"""Carries Mooncake's connections between machines, each with a proof of the cluster secret.

Mooncake asks nobody for a key, so it is only ever reached over loopback. An engine's name is a
random loopback address with its handshake port, and it meets a peer of another machine like this:

    Mooncake -> entrance, on loopback -> the peer's gate, on its --host -> the peer's Mooncake

The entrance listens at the peer's loopback address, but on ports that are free here. So handshakes,
which are JSON and tell the ports, are rewritten as they pass. Pages pass untouched. A peer on this
machine is read directly.
"""

import errno
import fcntl
import logging
import os
import random
import re
import select
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from common.wire import ports
from common.wire.address import Address, family_of, resolve
from common.wire.proof import PROOF_SECONDS, Proof, ProvenListener, receive_exactly
from common.wire.secret import SECRET_VARIABLE, Secret, proof_key

HANDSHAKE_SECONDS = 30.0
FORGET_SECONDS = 600.0
"""An entrance is closed when its route has not been used for so long."""
_LENGTH_BYTES = 8
_DATA_PORT = re.compile(rb'("tcp_data_port"\s*:\s*)([1-9]\d*)')
PIPE_BYTES = 1 << 20
"""The most that Linux gives an ordinary user. A user's pipes may hold 64 times that together."""
IDLE_SECONDS = 1
KEEPALIVE_SECONDS = 300

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Access:
    """Where a process's pool may be read from, and by whom. The default is this machine alone."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    advertised: str = "127.0.0.1"
    secret: Secret | None = None

    @classmethod
    def checked(
        cls, host: str, advertised: str | None, secret: Secret | None, insecure: bool, risk: str
    ) -> "Access":
        """From a command's flags. `risk` is what other machines could do if it had no secret."""
        listening = ip_address(resolved := resolve(host))
        if not listening.is_loopback and not secret and not insecure:
            raise ValueError(
                f"--host {host} lets other machines {risk}: set a cluster secret (--secret-file "
                f"or ${SECRET_VARIABLE}), or pass --insecure"
            )
        if not advertised and listening.is_unspecified:
            advertised = resolve(socket.gethostname())
            log.info("advertising this machine as %s; --advertise-host changes that", advertised)
        return cls(resolved, resolve(advertised or resolved), secret)

    @property
    def beyond_loopback(self) -> bool:
        return not any(ip_address(host).is_loopback for host in (self.host, self.advertised))


class Segment(NamedTuple):
    """How a worker tells others where its pool is."""

    name: Address
    """The loopback address of its Mooncake engine."""
    gate: Address | None = None

    @classmethod
    def parse(cls, text: str) -> "Segment":
        return cls(*map(Address.parse, text.split("/", 1)[::-1]))

    def __str__(self) -> str:
        return f"{self.gate}/{self.name}" if self.gate else str(self.name)


def gate_proof(secret: Secret | None, gate: Address) -> Proof:
    """It covers the gate's address, so it cannot be replayed to another gate."""
    return Proof(proof_key(secret), f"gate {gate}")


class _Request(NamedTuple):
    """What a gate is told after the proof."""

    name: str
    port: int
    caller: str
    """The caller's own segment."""


@dataclass
class _Entrance:
    peer: Segment
    listeners: dict[int, socket.socket] = field(default_factory=dict)
    """By the peer's port that each leads to."""
    used_at: float = field(default_factory=time.monotonic)
    problem: str | None = None
    """The last problem that was logged."""
    handshakes: set[socket.socket] = field(default_factory=set)
    """Our engine's connections that wait for the peer's answer."""
    failed: bool = False
    """Whether a handshake has failed. Until `route` is called again, others fail at once."""


class Gate:
    """For the engine `name`, which listens on `engine_ports`. It lasts as long as the process.

    A peer has `patience` seconds to accept a connection.
    """

    def __init__(
        self,
        access: Access,
        name: Address,
        engine_ports: Collection[int],
        patience: float = PROOF_SECONDS,
    ) -> None:
        self._secret, self._engine_ports, self._patience = access.secret, engine_ports, patience
        self._entrances: dict[str, _Entrance] = {}
        self._selector, self._lock = selectors.EpollSelector(), threading.RLock()
        self.segment = Segment(name)
        if access.beyond_loopback:
            ports.check_own_user_is_known()
            # Tells peers that share our loopback, since abstract names have the same scope.
            self._marker = _mark(name)
            listener = _listen_in_range(access.host)
            gate = Address(access.advertised, listener.getsockname()[1])
            self.segment = Segment(name, gate)
            _in_thread(self._admit_peers, ProvenListener(listener, gate_proof(self._secret, gate)))
        _in_thread(self._admit_own_engine)

    def change_engine(self, name: Address, engine_ports: Collection[int]) -> None:
        """Those who ask for the one before are turned away, as after a restart."""
        if self.segment.gate:
            self._marker.close()
            self._marker = _mark(name)
        self._engine_ports, self.segment = engine_ports, Segment(name, self.segment.gate)

    def route(self, segment: str) -> str:
        """The name by which this machine's Mooncake reaches a peer."""
        peer = Segment.parse(segment)
        if not peer.gate or (segment not in self._entrances and _is_here(peer.name)):
            return str(peer.name)
        with self._lock:
            entrance = self._entrances.setdefault(segment, _Entrance(peer))
            entrance.failed = False
            self.keep(segment)
            return str(self._open(entrance, peer.name.port))

    def keep(self, segment: str) -> None:
        """Note that the route to `segment` is still in use."""
        if entrance := self._entrances.get(segment):
            entrance.used_at = time.monotonic()

    def forget(self, segment: str) -> None:
        """Close the route to `segment`. The next one has another name."""
        with self._lock:
            if entrance := self._entrances.pop(segment, None):
                for listener in entrance.listeners.values():
                    self._selector.unregister(listener)
                    listener.close()

    def _open(self, entrance: _Entrance, port: int) -> Address:
        """The local address that leads to the peer's `port`."""
        with self._lock:
            if not (listener := entrance.listeners.get(port)):
                listener = socket.create_server((entrance.peer.name.host, 0))
                listener.setblocking(False)
                ports.send_unpaced(listener)
                entrance.listeners[port] = listener
                self._selector.register(listener, selectors.EVENT_READ, (entrance, port))
            return Address(*listener.getsockname())

    def _admit_own_engine(self) -> None:
        while True:
            for key, _ in self._selector.select(FORGET_SECONDS):
                entrance, port = key.data
                try:
                    connection, _ = entrance.listeners[port].accept()
                except OSError:  # The caller has left, or the process has no descriptor to spare.
                    time.sleep(0.01)
                else:
                    _in_thread(self._carry_out, connection, entrance, port)
            self._forget_unused()

    def _forget_unused(self) -> None:
        with self._lock:
            for segment, entrance in list(self._entrances.items()):
                if time.monotonic() - entrance.used_at > FORGET_SECONDS:
                    self.forget(segment)

    def _carry_out(self, engine: socket.socket, entrance: _Entrance, port: int) -> None:
        try:
            with engine:
                # Another user of this machine must not get through with our secret.
                if not ports.left_open() and not ports.comes_from_own_user(engine):
                    return
                if port != entrance.peer.name.port:
                    with self._connect(entrance.peer, port) as peer:
                        _relay(engine, peer)
                elif not self._carry_handshake(engine, entrance):
                    return
            entrance.problem = None
        except OSError as error:
            if entrance.problem != (problem := error.strerror or str(error)):
                log.warning("cannot reach the KV pool at %s: %s", entrance.peer.gate, problem)
            entrance.problem = problem

    def _carry_handshake(self, engine: socket.socket, entrance: _Entrance) -> bool:
        """Returns whether it was tried. When one fails, all others with that peer end too.

        Over RDMA the thread that waits for a handshake is the one that reads from every peer, and
        it tries again many times.
        """
        with self._lock:
            if entrance.failed:
                return False
            entrance.handshakes.add(engine)
        try:
            with self._connect(entrance.peer, entrance.peer.name.port) as peer:
                self._ask(engine, peer, entrance)
        except OSError:
            with self._lock:
                entrance.failed = True
                for waiting in entrance.handshakes:
                    with suppress(OSError):
                        waiting.shutdown(socket.SHUT_RDWR)
            raise
        finally:
            with self._lock:
                entrance.handshakes.remove(engine)
        return True

    @contextmanager
    def _connect(self, peer: Segment, port: int) -> Iterator[socket.socket]:
        with self._prove_to(peer) as connection:
            _send(connection, msgpack.encode(_Request(str(peer.name), port, str(self.segment))))
            yield connection

    def _prove_to(self, peer: Segment) -> socket.socket:
        assert peer.gate
        return gate_proof(self._secret, peer.gate).connect(peer.gate, self._patience)

    def _ask(self, engine: socket.socket, peer: socket.socket, entrance: _Entrance) -> None:
        def data_port_here(found: re.Match[bytes]) -> bytes:
            return b"%b%d" % (found[1], self._open(entrance, int(found[2])).port)

        name, alias = str(entrance.peer.name), str(Address(*engine.getsockname()))
        _send(peer, _rename(_receive(engine), alias, name))
        # A busy engine may answer late, but only as long as its gate shows that it is still there.
        deadline, answered = time.monotonic() + HANDSHAKE_SECONDS, select.poll()
        answered.register(peer, select.POLLIN)
        while not answered.poll(1000 * self._patience / 4) and time.monotonic() < deadline:
            self._prove_to(entrance.peer).close()
        answer = _rename(_receive(peer, self._patience), name, alias)
        _send(engine, _DATA_PORT.sub(data_port_here, answer))

    def _admit_peers(self, listener: ProvenListener) -> None:
        while True:
            if connection := listener.accept(FORGET_SECONDS):
                _in_thread(self._carry_in, connection)

    def _carry_in(self, peer: socket.socket) -> None:
        name = self.segment.name
        with peer, suppress(OSError, ValueError, DecodeError):  # The caller logs it.
            request = msgpack.decode(_receive(peer), type=_Request)
            # The caller may be looking for a worker that had this address before.
            if request.name != str(name) or request.port not in self._engine_ports:
                return
            if request.port == name.port:
                return self._answer(peer, request.caller)
            with socket.create_connection((name.host, request.port), PROOF_SECONDS) as engine:
                _relay(peer, engine)

    def _answer(self, peer: socket.socket, caller: str) -> None:
        """Pass a handshake in. Over RDMA the engine may call back, so the caller gets a route."""
        name, alias = str(Segment.parse(caller).name), self.route(caller)
        # Mooncake takes one handshake at a time, so it must never wait for the network.
        question = _rename(_receive(peer), name, alias)
        with socket.create_connection(self.segment.name, PROOF_SECONDS) as engine:
            _send(engine, question)
            answer = _receive(engine)
        _send(peer, _rename(answer, alias, name))


def _rename(handshake: bytes, old: str, new: str) -> bytes:
    return re.sub(re.escape(old.encode()) + rb"(?!\d)", new.encode(), handshake)


def _send(connection: socket.socket, frame: bytes) -> None:
    """Framed as Mooncake frames its handshakes."""
    connection.sendall(len(frame).to_bytes(_LENGTH_BYTES, "little") + frame)


def _receive(connection: socket.socket, timeout: float = HANDSHAKE_SECONDS) -> bytes:
    connection.settimeout(timeout)
    length = int.from_bytes(receive_exactly(connection, _LENGTH_BYTES), "little")
    return receive_exactly(connection, length)


def _marker(name: Address) -> str:
    return f"\0baton-{name}"


def _mark(name: Address) -> socket.socket:
    marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    marker.bind(_marker(name))
    return marker


def _is_here(name: Address) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return not probe.connect_ex(_marker(name))


def _listen_in_range(host: str) -> socket.socket:
    """Use Mooncake's own port range, since that is what firewalls are set up for."""
    first = int(os.environ.get("MC_MIN_RPC_PORT", "15000"))
    last = int(os.environ.get("MC_MAX_RPC_PORT", "17000"))
    for port in random.SystemRandom().sample(range(first, last + 1), last + 1 - first):
        try:
            return socket.create_server((host, port), family=family_of(host))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ValueError(f"cannot listen on {host}: {error.strerror}") from None
    raise ValueError(f"no port from {first} to {last} is free: raise MC_MAX_RPC_PORT")


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    try:
        threading.Thread(target=work, args=arguments, daemon=True).start()
    except RuntimeError as error:  # That connection is lost, and its caller must go on accepting.
        log.error("cannot carry a connection of Mooncake's: %s", error)


def _relay(reader: socket.socket, source: socket.socket) -> None:
    """Move requests to `source` and KV pages back, until either side has ended."""
    for connection in reader, source:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Otherwise a host that has vanished would keep these threads for ever.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    requests = threading.Thread(target=_one_way, args=[_copy, reader, source], daemon=True)
    requests.start()
    # A batch thread preempts no other when bytes arrive, so it moves more of them in each call.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _one_way(_splice, source, reader)
    requests.join()


def _one_way(
    move: Callable[[socket.socket, socket.socket], None], source: socket.socket, sink: socket.socket
) -> None:
    with suppress(OSError):
        move(source, sink)
    for connection in source, sink:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    while data := source.recv(1 << 16):
        sink.sendall(data)


def _splice(source: socket.socket, sink: socket.socket) -> None:
    """Through a pipe, so that no byte is copied. The pipe is closed while nothing comes."""
    source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", IDLE_SECONDS, 0))
    readable = select.poll()
    readable.register(source, select.POLLIN)
    while readable.poll():
        outlet, inlet = os.pipe()
        try:
            with suppress(PermissionError):  # A smaller pipe is only slower.
                fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            while held := os.splice(source.fileno(), inlet, 1 << 30):
                while held:
                    held -= os.splice(outlet, sink.fileno(), held)
            return
        except BlockingIOError:  # Nothing came in time. Only reading has a timeout.
            continue
        finally:
            os.close(outlet)
            os.close(inlet)
