"""Finds the workers behind the configured names, and brings each into the fleet when it is up."""

import asyncio
import logging
import socket
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Literal, cast, get_args

import httpx
import msgspec

from common.wire.address import Address
from common.wire.info import ModelFiles, Role, WorkerInfo, protocol_of
from common.wire.local import socket_file
from common.wire.messages import PROTOCOL_VERSION
from common.wire.secret import Secret, http_headers
from router.cluster.driver import Driver
from router.core.sequence import ModelKey
from router.errors import BadField
from router.text.model import TextModel, TextOptions
from router.text.tokenizer import import_transformers

_LONGEST_REASON = 1000
Edit = Role | Literal["removed"]

RESOLVE_SECONDS = 2.0
POLL_SECONDS = 0.2
RETRY_SECONDS = 2.0
"""The pause before an unusable worker is asked again."""
INFO_TIMEOUT_SECONDS = 2.0
MODEL_TIMEOUT_SECONDS = 30.0
COMMAND_TIMEOUT_SECONDS = 6.0
"""A little longer than a worker waits for its own engine."""

log = logging.getLogger(__name__)


class Unusable(Exception):
    """The worker answers, but cannot be used until somebody changes something."""


@dataclass
class Target:
    """One address that a configured name resolves to, or did until lately."""

    address: Address
    role: Role
    problem: str = "it has not answered yet"
    """Why it is not in the fleet. Meaningless while it is."""
    is_unusable: bool = False
    """Whether it has ever answered and been turned down."""


class WorkerEdits:
    """The workers that an operator has added or removed.

    A router's processes share them through files in `folder`, which `refresh` reads.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.by_address: dict[Address, Edit] = {}

    def set(self, address: Address, edit: Edit) -> None:
        self.by_address[address] = edit
        if self._folder:
            with NamedTemporaryFile("w", dir=self._folder, delete=False) as draft:
                draft.write(edit)
            Path(draft.name).rename(self._folder / f"worker-{address}")

    def forget(self, address: Address) -> None:
        del self.by_address[address]
        if self._folder:
            (self._folder / f"worker-{address}").unlink(missing_ok=True)

    def refresh(self) -> None:
        if not self._folder:
            return
        self.by_address = {}
        for path in self._folder.glob("worker-*"):
            address = Address.parse(path.name.removeprefix("worker-"))
            with suppress(FileNotFoundError):  # Another process has just forgotten it.
                self.by_address[address] = cast(Edit, path.read_text())


class Discovery:
    def __init__(
        self,
        names: list[tuple[Role, Address]],
        secret: Secret | None,
        driver: Driver,
        options: TextOptions,
        edits: WorkerEdits,
        socket_dir: Path | None = None,
    ) -> None:
        self.targets: dict[tuple[Role, Address], Target] = {}
        self.models: dict[ModelKey, TextModel] = {}
        self.model_names: dict[str, str] = {}
        """Every name served since the start, with its model's first name. A request for one of
        them is worth a wait."""
        self._resolved: dict[tuple[Role, Address], list[Address]] = {name: [] for name in names}
        self._listed: Counter[tuple[Role, Address]] = Counter()
        """How many of the names resolve to each address."""
        self._first_ranks: dict[tuple[Role, Address], Address] = {}
        """For each data-parallel rank that was found through its first rank, that one's address."""
        self._by_text: dict[str, TextModel] = {}
        """By `text_digest`, so that new weights do not load the tokenizer again."""
        self._edits = edits
        self._driver = driver
        self._options = options
        self._has_secret = secret is not None
        self._loading = asyncio.Lock()
        self.http = worker_client(secret, socket_dir)
        """For every call to a worker's HTTP port. It is closed when `run` ends."""

    @property
    def addresses(self) -> list[Address]:
        return list(dict.fromkeys(target.address for target in self.targets.values()))

    async def run(self) -> None:
        async with aclosing(self.http), asyncio.TaskGroup() as tasks:
            for role, name in self._resolved:
                tasks.create_task(self._follow(role, name, tasks))
            tasks.create_task(self._follow_edits(tasks))
            async with self._loading:  # No worker joins meanwhile.
                await self._learn_last_update()
                await asyncio.to_thread(import_transformers)

    async def info(self, address: Address) -> WorkerInfo:
        return read_info(await self._ask("GET", address, "/info", INFO_TIMEOUT_SECONDS))

    async def command(self, address: Address, path: str) -> str | None:
        """Post to one of a worker's routes. Returns what went wrong, if anything did."""
        try:
            await self._ask("POST", address, path, COMMAND_TIMEOUT_SECONDS)
        except (httpx.HTTPError, Unusable) as error:
            return explain(error)
        return None

    async def add(self, name: Address) -> Address:
        """The worker must be up, so that a mistake shows at once. It says which role it has."""
        try:
            address, *others = await resolve(name)
            if others:
                raise Unusable("the name has several addresses: add each")
            info = await self.info(address)
        except (httpx.HTTPError, OSError, ValueError, RecursionError) as error:
            raise Unusable(explain(error)) from None
        if str(address) not in self._driver.fleet.workers:
            self._check(Target(address, info.listed_as), info)
        self._edits.set(address, info.listed_as)
        return address

    def remove(self, address: Address) -> None:
        """It gets nothing new from this router, and is let go once its requests have ended."""
        self._edits.set(address, "removed")

    async def _learn_last_update(self) -> None:
        """Ask every worker before any joins, or one that has missed the last update could serve."""

        async def ask(role: Role, address: Address) -> None:
            self._check(Target(address, role), info := await self.info(address))
            self._driver.fleet.versions.note(info)

        async def ask_all(role: Role, name: Address) -> None:
            asked = [ask(role, address) for address in await resolve(name)]
            await asyncio.gather(*asked, return_exceptions=True)

        # What goes wrong is reported when the same worker tries to join.
        asked = [ask_all(role, name) for role, name in self._resolved]
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * INFO_TIMEOUT_SECONDS):
                await asyncio.gather(*asked, return_exceptions=True)

    async def _follow_edits(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            self._edits.refresh()
            for role, address in self._first_ranks:
                self._begin_watching(role, address, tasks)
            for address, edit in list(self._edits.by_address.items()):
                if edit != "removed":
                    self._begin_watching(edit, address, tasks)
                elif not any(self._is_listed(role, address) for role in get_args(Role)):
                    self._edits.forget(address)  # Another pod may get this address.
            await asyncio.sleep(POLL_SECONDS)

    def _is_wanted(self, role: Role, address: Address) -> bool:
        edit = self._edits.by_address.get(address)
        return edit == role if edit else self._is_listed(role, address)

    def _is_listed(self, role: Role, address: Address) -> bool:
        """A data-parallel rank counts as listed for as long as its first rank is wanted."""
        first = self._first_ranks.get((role, address))
        return (role, address) in self._listed or bool(first and self._is_wanted(role, first))

    def _note_dp_ranks(self, target: Target, ranks: list[Address]) -> None:
        """Record the other data-parallel ranks that this worker names, in place of earlier ones."""
        role, first = target.role, target.address
        others = {
            key: rank for key, rank in self._first_ranks.items() if (key[0], rank) != (role, first)
        }
        # A rank that another has named may not name any itself, or two could keep each other alive.
        named = [] if (role, first) in others else [a for a in ranks if a != first]
        self._first_ranks = others | {(role, address): first for address in named}

    def _begin_watching(self, role: Role, address: Address, tasks: asyncio.TaskGroup) -> None:
        if (role, address) not in self.targets and self._is_wanted(role, address):
            target = self.targets[role, address] = Target(address, role)
            tasks.create_task(self._watch(target))

    async def _follow(self, role: Role, name: Address, tasks: asyncio.TaskGroup) -> None:
        failing = False
        while True:
            addresses = self._resolved[role, name]
            try:
                addresses, failing = await resolve(name), False
            except OSError as error:
                if not failing:
                    log.warning("cannot resolve --%s %s: %s", role, name, error)
                failing = True
                # A name server that is down says nothing about the workers.
                if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
                    addresses = []
            self._note_resolved(role, name, addresses)
            for address in addresses:
                self._begin_watching(role, address, tasks)
            await asyncio.sleep(RESOLVE_SECONDS)

    def _note_resolved(self, role: Role, name: Address, addresses: list[Address]) -> None:
        if addresses != self._resolved[role, name]:
            self._listed -= Counter((role, address) for address in self._resolved[role, name])
            self._listed.update((role, address) for address in addresses)
            self._resolved[role, name] = addresses

    async def _watch(self, target: Target) -> None:
        """Keep the worker at this address in the fleet, until the address is gone and idle."""
        while True:
            listed = self._is_wanted(target.role, target.address)
            worker = self._driver.fleet.workers.get(str(target.address))
            if worker and worker.info.listed_as == target.role:
                self._driver.fleet.retire(worker, not listed)
            elif listed:
                await self._try_to_join(target)
            else:
                del self.targets[target.role, target.address]
                self._note_dp_ranks(target, [])
                return
            await asyncio.sleep(POLL_SECONDS)

    async def _try_to_join(self, target: Target) -> None:
        try:
            info = await self.info(target.address)
            self._check(target, info)
            dp_ranks = _other_dp_ranks(target.address, info)
            await self._load_model(target.address, ModelKey.of(info), info.text_digest)
            self._check(target, info)  # Others may have joined while the model was loading.
        except httpx.HTTPError as error:
            target.problem = explain(error)
        except (Unusable, ValueError, RecursionError) as error:
            if target.problem != str(error):
                log.error("cannot use %s worker %s: %s", target.role, target.address, error)
            target.problem, target.is_unusable = str(error), True
            await asyncio.sleep(RETRY_SECONDS)
        else:
            target.problem = f"the connection to its message port {info.message_port} was lost"
            self._note_names(info)
            self._driver.connect(target.address, info)
            self._note_dp_ranks(target, dp_ranks)
            self._forget_unused_models()

    def _note_names(self, info: WorkerInfo) -> None:
        """An alias never takes over the first name of a model that is in the fleet."""
        taken = {worker.model.name for worker in self._driver.fleet.workers.values()}
        names = [info.served_model_name, *(name for name in info.aliases if name not in taken)]
        self.model_names |= dict.fromkeys(names, info.served_model_name)

    def _check(self, target: Target, info: WorkerInfo) -> None:
        if (role := info.listed_as) != target.role:
            raise Unusable(f"it is a {role} worker: list it under --{role}")
        if self._has_secret and not info.has_secret:
            raise Unusable(
                "it has no cluster secret, unlike this router: give both a --secret-file"
            )
        if not 0 < info.message_port < 65536:
            raise Unusable(f"its message port is {info.message_port}")
        for worker in self._driver.fleet.workers.values():
            if worker.info.instance == info.instance or worker.address == str(target.address):
                raise Unusable(f"it is in the fleet already, as {worker.address}")

    async def _load_model(self, address: Address, key: ModelKey, text_digest: str) -> None:
        async with self._loading:
            if text_digest in self._by_text:
                self.models.setdefault(key, self._by_text[text_digest])
            if key in self.models:
                return
            body = await self._ask("GET", address, "/model", MODEL_TIMEOUT_SECONDS)
            try:
                files = msgspec.msgpack.decode(body, type=ModelFiles)
                self.models[key] = await asyncio.to_thread(TextModel.load, files, self._options)
            except BadField as error:
                raise Unusable(f"its model cannot use --chat-template: {error}") from error
            except Exception as error:  # Tokenizers raises plain Exceptions.
                raise Unusable(f"its tokenizer cannot be loaded: {error}") from error
            self._by_text[text_digest] = self.models[key]

    def _forget_unused_models(self) -> None:
        used = {worker.model for worker in self._driver.fleet.workers.values()}
        self.models = {key: model for key, model in self.models.items() if key in used}
        kept = set(map(id, self.models.values()))
        self._by_text = {text: model for text, model in self._by_text.items() if id(model) in kept}

    async def _ask(self, method: str, address: Address, path: str, timeout: float) -> bytes:
        response = await self.http.request(method, f"http://{address}{path}", timeout=timeout)
        if response.status_code in (401, 403):
            raise Unusable("it wants another cluster secret: give both the same --secret-file")
        if response.status_code == 404:
            raise Unusable(f"it has no {path}: give the HTTP port of a Baton worker")
        return response.raise_for_status().content


class _WorkerTransport(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except AttributeError as error:
            # If the worker dies just as it accepts, uvloop has dropped the socket that anyio reads.
            raise httpx.ConnectError("the connection was reset", request=request) from error


class _LocalTransport(httpx.AsyncBaseTransport):
    def __init__(self, folder: Path, limits: httpx.Limits) -> None:
        self._to = cache(
            lambda port: _WorkerTransport(
                uds=socket_file(folder, port), limits=limits, verify=False, trust_env=False
            )
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self._to(request.url.port or 80).handle_async_request(request)


def worker_client(secret: Secret | None, socket_dir: Path | None = None) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    local = _LocalTransport(socket_dir, limits) if socket_dir else None
    return httpx.AsyncClient(
        headers=http_headers(secret),
        transport=local or _WorkerTransport(limits=limits, trust_env=False),
        trust_env=False,  # A proxy from the environment is for the internet, not for workers.
    )


def explain(error: Exception) -> str:
    """Why a call failed, in the worker's own words if it gave any."""
    if isinstance(error, httpx.HTTPStatusError):
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            return str(error.response.json()["detail"])[:_LONGEST_REASON]
        return f"it answered with status {error.response.status_code}"
    if isinstance(error, httpx.HTTPError):
        return f"it cannot be reached ({type(error).__name__})"
    return str(error)


def read_info(body: bytes) -> WorkerInfo:
    """The protocol is read first, since another's `WorkerInfo` may not decode at all."""
    if (protocol := protocol_of(body)) != PROTOCOL_VERSION:
        raise Unusable(
            f"it speaks protocol {protocol} and this router {PROTOCOL_VERSION}: "
            "run releases that match"
        )
    return msgspec.json.decode(body, type=WorkerInfo)


def _other_dp_ranks(first: Address, info: WorkerInfo) -> list[Address]:
    """Ranks on the first rank's host are reached under the same host name as it was."""
    named = map(Address.parse, info.siblings)
    return [Address(first.host, a.port) if a.host == info.advertise_host else a for a in named]


async def resolve(name: Address) -> list[Address]:
    """The name's IPv4 addresses, else its IPv6 ones: a host that has both is still one worker."""
    found = await asyncio.to_thread(socket.getaddrinfo, *name, type=socket.SOCK_STREAM)
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({Address(str(entry[4][0]), name.port) for entry in found})
