"""`baton status`: the fleet as one router sees it, once or in a live table."""

import ssl
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, get_args

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from baton.tools.output import printable
from common.wire.info import Role
from router.core.balance import SATURATED, bottleneck

TIMEOUT_SECONDS = 5.0
REFRESH_SECONDS = 1.0
PIPE_WIDTH = 200
"""So that a row stays one line for grep."""


@dataclass(frozen=True)
class StatusSettings:
    url: Annotated[str, Argument(help="The router, as http://host:port.")]
    once: Annotated[
        bool, Option("--once", help="Print one snapshot, which is the default in a pipe.")
    ] = False
    json: Annotated[bool, Option("--json", help="Print one snapshot as JSON.")] = False
    admin_key: Annotated[
        str | None, Option(envvar="BATON_ADMIN_KEY", help="The router's --admin-key.")
    ] = None


class WorkerEntry(msgspec.Struct):
    """One item of `GET /workers`. An absent worker has no figures."""

    address: str
    role: Role
    ready: bool
    state: str
    problem: str | None = None
    model: str | None = None
    load: float = 0.0
    kv_tokens_total: int = 0
    kv_tokens_used: int = 0
    requests: int = 0
    other_routers_requests: int = 0
    cached_pages: int = 0


class RoleSummary(msgspec.Struct):
    workers: int
    ready: int
    load: float | None
    """The mean load of the ready workers."""


class Snapshot(msgspec.Struct):
    bottleneck: Role | None
    roles: dict[Role, RoleSummary]
    requests_open: int
    requests_queued: int
    workers: list[WorkerEntry]

    @classmethod
    def of(cls, workers: list[WorkerEntry], requests_open: int, requests_queued: int) -> "Snapshot":
        loads = {r: [w.load for w in workers if w.ready and w.role == r] for r in get_args(Role)}
        roles = {
            role: RoleSummary(
                sum(w.role == role for w in workers), len(each), fmean(each) if each else None
            )
            for role, each in loads.items()
        }
        workers = sorted(workers, key=lambda w: (w.role != "prefill", w.address))
        return cls(bottleneck(loads), roles, requests_open, requests_queued, workers)


class RouterClient:
    def __init__(self, url: str, admin_key: str | None) -> None:
        self.url = _base_url(url)
        if admin_key and not (admin_key.isprintable() and admin_key == admin_key.strip()):
            raise ValueError("--admin-key must be one line, without white space at its ends")
        self._http = httpx.Client(
            base_url=self.url,
            headers={b"Authorization": f"Bearer {admin_key}".encode()} if admin_key else {},
            timeout=TIMEOUT_SECONDS,
            verify=ssl.create_default_context(),
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def snapshot(self) -> Snapshot:
        listing, metrics = self._get("/workers"), self._get("/metrics")
        try:
            workers = msgspec.json.decode(listing.content, type=list[WorkerEntry])
            families = text_string_to_metric_families(metrics.text)
            values = {s.name: s.value for family in families for s in family.samples}
            counts = [int(values[f"baton_router_requests_{name}"]) for name in ("open", "queued")]
        except (msgspec.DecodeError, ValueError, KeyError):
            raise OSError(f"{self.url} does not answer like a Baton router") from None
        return Snapshot.of(workers, *counts)

    def _get(self, path: str) -> httpx.Response:
        try:
            response = self._http.get(path)
        except httpx.HTTPError as error:
            raise OSError(f"cannot reach {self.url}: {str(error) or repr(error)}") from None
        if (status := response.status_code) == 401:
            raise OSError("the admin key is missing or wrong: set --admin-key or $BATON_ADMIN_KEY")
        if status == 403:
            raise OSError("this router does not list its workers: start it with --admin-key")
        if status != 200:
            raise OSError(f"{self.url}{path} answered {status}: give the URL of a Baton router")
        return response


def _base_url(text: str) -> str:
    """Also accepts a URL without a scheme, or with the /v1 of a client's base URL."""
    problem = ValueError("give the router's URL as http://host:port, without credentials or query")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        raise problem from None
    extras = url.userinfo or url.query or url.fragment
    if url.scheme not in ("http", "https") or not url.host or extras or (url.port or 0) > 65535:
        raise problem
    return str(url).rstrip("/").removesuffix("/v1")


def verdict(snapshot: Snapshot) -> Text:
    if not snapshot.roles["decode"].ready:
        return Text("No decode worker is ready, so requests wait.", "bold red")
    if (prefill := snapshot.roles["prefill"]).workers and not prefill.ready:
        return Text("No prefill worker is ready, so decode workers compute prompts.", "bold red")
    if role := snapshot.bottleneck:
        return Text(f"The bottleneck is {role}: add a {role} worker.", "bold yellow")
    return Text(f"No bottleneck: no role's load reaches {SATURATED:.0%}.", "bold green")


def render(snapshot: Snapshot) -> Group:
    summary = [
        f"{role}: {its.ready} of {its.workers} ready"
        + ("" if its.load is None else f", load {its.load:.0%}")
        for role, its in snapshot.roles.items()
    ]
    summary.append(f"requests: {snapshot.requests_open} open, {snapshot.requests_queued} queued")
    table = Table(box=None, pad_edge=False)
    for name in "Worker", "Role", "State":
        table.add_column(name, overflow="fold")
    for name in "Load", "Requests", "KV used", "KV tokens":
        table.add_column(name, justify="right")
    for worker in snapshot.workers:
        table.add_row(*map(plain, _cells(worker)), style=None if worker.ready else "red")
    problems = [plain(f"{w.address}: {w.problem}") for w in snapshot.workers if w.problem]
    return Group(verdict(snapshot), *map(Text, summary), Text(), table, *problems)


def plain(text: str) -> Text:
    """A server's text, which rich must not read as markup."""
    return Text(printable(text))


def _cells(worker: WorkerEntry) -> list[str]:
    cells = [worker.address, worker.role, worker.state]
    if total := worker.kv_tokens_total:
        requests = worker.requests + worker.other_routers_requests
        used = worker.kv_tokens_used / total
        cells += [f"{worker.load:.0%}", f"{requests:,}", f"{used:.0%}", f"{total:,}"]
    return cells


def run_status(settings: StatusSettings) -> None:
    with closing(RouterClient(settings.url, settings.admin_key)) as router:
        snapshot, console = router.snapshot(), Console()
        if settings.json:
            print(msgspec.json.encode(snapshot).decode())
        elif not (sys.stdout.isatty() and console.is_interactive):
            Console(width=PIPE_WIDTH).print(render(snapshot))
        elif settings.once:
            console.print(render(snapshot))
        else:
            live = Live(render(snapshot), console=console, auto_refresh=False)
            with suppress(KeyboardInterrupt), live:
                _follow(router, live)


def _follow(router: RouterClient, live: Live) -> None:
    while True:
        live.refresh()
        time.sleep(REFRESH_SECONDS)
        try:
            live.update(render(router.snapshot()))
        except OSError as error:  # A router may be restarting, and old figures would mislead.
            live.update(plain(f"{error}. Trying again"))
