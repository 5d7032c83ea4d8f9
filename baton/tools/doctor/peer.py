"""The path to a worker, port by port, as a router or another worker would take it.

Only the given address is contacted, even if the worker advertises another.
"""

import socket
import time
from dataclasses import dataclass

import httpx
import msgspec
import zmq

from baton.tools.doctor.finding import Finding, Findings, Status
from common.wire import sockets
from common.wire.address import Address, is_this_machine
from common.wire.info import WorkerInfo, protocol_of
from common.wire.messages import PROTOCOL_VERSION, Ping, Pong, ToRouter
from common.wire.secret import SECRET_VARIABLE, Secret, http_headers
from kvtransfer.gate import gate_proof
from kvtransfer.mooncake import Transport

_LARGEST_INFO = 1 << 20
_SAME_SECRET = f"give every process the same --secret-file or ${SECRET_VARIABLE}"
_NO_WORKER = "give the HTTP port of a worker: by default 8100 for prefill, and 8200 for decode"


@dataclass(frozen=True)
class LocalSide:
    """What this machine would connect with."""

    secret: Secret | None
    timeout: float
    transport: Transport | None
    """None if no worker runs here."""
    transport_is_given: bool


def check_peer(name: Address, local: LocalSide) -> Findings:
    try:
        found = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        remedy = "correct the name, or give the worker's IP address"
        yield Finding(f"{name} name", "fail", f"cannot be resolved: {error}", remedy)
        return
    # Like the router, use all of a name's IPv4 addresses, or its IPv6 ones if it has none.
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    for host in sorted({str(entry[4][0]) for entry in found}):
        yield from _PeerCheck(Address(host, name.port), local).findings()


@dataclass(frozen=True)
class _PeerCheck:
    address: Address
    local: LocalSide

    def findings(self) -> Findings:
        try:
            status, body = self._get_info()
        except httpx.HTTPError as error:
            remedy = "start the worker with a --host that this machine reaches, and open its --port"
            yield self._found("http", "fail", f"no answer: {_why(error)}", remedy)
            return
        if status == 401:
            yield self._found("http", "ok", "answers")
            detail = "it has another one" if self.local.secret else "it wants one, and none is set"
            yield self._found("secret", "fail", detail, _SAME_SECRET)
        elif status == 503:
            remedy = "wait until its /ready answers 200, or see its log"
            yield self._found("http", "fail", "it is still starting", remedy)
        elif status != 200:
            yield self._found("http", "fail", f"/info answers {status}", _NO_WORKER)
        else:
            yield from self._read(body)

    def _read(self, body: bytes) -> Findings:
        try:
            protocol = protocol_of(body)
            same = protocol == PROTOCOL_VERSION
            info = msgspec.json.decode(body, type=WorkerInfo) if same else None
        except (ValueError, RecursionError):
            yield self._found("http", "fail", "its /info is not a worker's", _NO_WORKER)
            return
        if not info:
            yield self._found("http", "ok", "answers")
            detail = f"it speaks {protocol}, and this release {PROTOCOL_VERSION}"
            yield self._found("protocol", "fail", detail, "run releases that match")
            return
        yield self._state(info)
        yield self._found("protocol", "ok", str(protocol))
        yield (secret := self._secret(info))
        yield self._advertised(info.advertise_host)
        if secret.status != "fail":
            yield self._messages(info)
        yield self._mooncake(info, secret.status != "fail")
        if self.local.transport:
            yield self._transport(info.compatibility.transport)

    def _get_info(self) -> tuple[int, bytes]:
        secret, url = self.local.secret, f"http://{self.address}/info"
        headers = http_headers(secret)
        # trust_env=False, or $http_proxy would send the secret's token to the proxy.
        with httpx.stream(
            "GET", url, headers=headers, timeout=self.local.timeout, trust_env=False
        ) as response:
            body = b""
            for part in response.iter_raw():
                if len(body := body + part) > _LARGEST_INFO:
                    break
            return response.status_code, body

    def _state(self, info: WorkerInfo) -> Finding:
        detail = f"a {info.role} worker for {info.served_model_name}, {info.state}"
        if info.state == "ready":
            return self._found("http", "ok", detail)
        remedy = "it takes no new requests: see its log and its /health"
        return self._found("http", "fail" if info.state == "sick" else "warn", detail, remedy)

    def _secret(self, info: WorkerInfo) -> Finding:
        if self.local.secret and not info.has_secret:
            return self._found("secret", "fail", "it has none, and one is set here", _SAME_SECRET)
        if self.local.secret:
            return self._found("secret", "ok", "accepted")
        if is_this_machine(self.address.host):
            return self._found("secret", "skip", "neither side has one")
        detail = "it has none, so whoever reaches it can command it"
        return self._found("secret", "warn", detail, _SAME_SECRET)

    def _advertised(self, host: str) -> Finding:
        if host == self.address.host:
            return self._found("address", "ok", f"it tells other workers {host}")
        if is_this_machine(host) and not is_this_machine(self.address.host):
            detail = f"it tells other workers {host}, which only its own machine reaches"
            remedy = f"start it with --advertise-host {self.address.host}"
            return self._found("address", "fail", detail, remedy)
        detail = f"it tells other workers {host}, which was not contacted"
        remedy = f"check --peer {Address(host, self.address.port)} too, or set its --advertise-host"
        return self._found("address", "warn", detail, remedy)

    def _messages(self, info: WorkerInfo) -> Finding:
        port = info.message_port
        if problem := self._connect(port):
            remedy = "give the worker a fixed --message-port, and open that in the firewall"
            return self._found("messages", "fail", f"port {port}: {problem}", remedy)
        if not (pong := self._ping(port)):
            detail = f"port {port} takes connections, but no worker answers a ping there"
            return self._found("messages", "fail", detail, "see the worker's log and its /health")
        if pong.instance != info.instance:
            remedy = "give the worker's own address, and not that of a load balancer"
            return self._found("messages", "fail", f"port {port} is another worker's", remedy)
        return self._found("messages", "ok", f"port {port} answers a ping")

    def _mooncake(self, info: WorkerInfo, same_secret: bool) -> Finding:
        port = info.mooncake_port
        if problem := self._connect(port):
            if not self.local.transport:
                detail = f"port {port} is closed to this machine, and a router does not need it"
                return self._found("mooncake", "skip", detail)
            remedy = "open MC_MIN_RPC_PORT to MC_MAX_RPC_PORT (15000-17000) between workers"
            return self._found("mooncake", "fail", f"port {port}: {problem}", remedy)
        # Only a worker that other machines reach has a gate in front of Mooncake's port.
        if is_this_machine(info.advertise_host) or not same_secret:
            return self._found("mooncake", "ok", f"port {port} takes connections")
        proof = gate_proof(self.local.secret, Address(info.advertise_host, port))
        try:
            proof.connect(Address(self.address.host, port), self.local.timeout).close()
        except OSError as error:
            detail = f"port {port} is not this worker's gate: {_why(error)}"
            remedy = "forward each port of MC_MIN_RPC_PORT to MC_MAX_RPC_PORT to the same number"
            return self._found("mooncake", "fail", detail, remedy)
        return self._found("mooncake", "ok", f"port {port} takes this machine's proof")

    def _transport(self, theirs: str) -> Finding:
        if theirs == (ours := self.local.transport):
            return self._found("transport", "ok", theirs)
        detail = f"it uses {theirs}, and a worker here would use {ours}"
        remedy = "only workers with one transport are paired: give both the same --transport"
        status: Status = "fail" if self.local.transport_is_given else "warn"
        return self._found("transport", status, detail, remedy)

    def _connect(self, port: int) -> str | None:
        """Why the port cannot be reached, or None if it can."""
        if not 0 < port < 65536:
            return "there is no such port"
        try:
            socket.create_connection((self.address.host, port), self.local.timeout).close()
        except OSError as error:
            return _why(error)
        return None

    def _ping(self, port: int) -> Pong | None:
        address, deadline = Address(self.address.host, port), time.monotonic() + self.local.timeout
        with (
            sockets.Context() as context,
            sockets.dealer(context, address, self.local.secret) as dealer,
        ):
            dealer.connect(f"tcp://{address}")
            try:
                dealer.send(msgspec.msgpack.encode(Ping([])), zmq.NOBLOCK)
                while (left := deadline - time.monotonic()) > 0 and dealer.poll(int(left * 1000)):
                    message = msgspec.msgpack.decode(dealer.recv(), type=ToRouter)
                    if isinstance(message, Pong):
                        return message
            except (zmq.Again, ValueError):
                return None
        return None

    def _found(self, part: str, status: Status, detail: str, remedy: str | None = None) -> Finding:
        return Finding(f"{self.address} {part}", status, detail, remedy)


def _why(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
