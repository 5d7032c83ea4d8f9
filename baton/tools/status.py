"""`baton status`: the fleet as one router sees it, once or in a live table."""

import ssl
import sys
import time
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, NamedTuple, get_args

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text
from typer import Argument, Exit, Option

from baton.tools.output import printable
from common.wire.info import Role
from router.api.http.access_log import CLIENT_LEFT
from router.core.balance import SATURATED, bottleneck
from router.errors import Error

TIMEOUT_SECONDS = 5.0
REFRESH_SECONDS = 1.0
LIVE_READINGS = 10
"""The live table's rates and latencies are over so many refreshes."""
PIPE_WIDTH = 200
"""So that a row stays one line for grep."""


@dataclass(frozen=True)
class StatusSettings:
    url: Annotated[str, Argument(help="The router, as http://host:port.")] = "127.0.0.1:8000"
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
    kv_store_up: bool | None = None
    pooling: bool = False


class RoleSummary(msgspec.Struct):
    workers: int
    ready: int
    load: float | None
    """The mean load of the ready workers."""


class Counters(NamedTuple):
    """One reading of a router's metrics."""

    read_at: float
    values: dict[str, float]
    """By name, without `baton_router_`."""
    ended: dict[int, float]
    """Requests, by their status."""

    @classmethod
    def parse(cls, text: str) -> "Counters":
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        values = {s.name.removeprefix("baton_router_"): s.value for s in samples}
        requests = [s for s in samples if s.name == "baton_router_requests_total"]
        ended = {int(s.labels["status"]): s.value for s in requests}
        return cls(time.monotonic(), values, ended)


class Outcomes(msgspec.Struct):
    """Of the requests that ended in some span of time. The latencies are means."""

    requests: int
    errors: dict[int, int]
    """By status. A client that left is no error."""
    ttft_seconds: float | None
    itl_seconds: float | None

    @classmethod
    def between(cls, before: Counters, after: Counters) -> "Outcomes":
        def mean(name: str) -> float | None:
            count, total = (_growth(before, after, f"{name}_{part}") for part in ("count", "sum"))
            return total / count if count else None

        ended = {s: int(n - before.ended.get(s, 0)) for s, n in sorted(after.ended.items())}
        errors = {s: n for s, n in ended.items() if n and s not in (200, CLIENT_LEFT)}
        ttft, itl = mean("first_token_seconds"), mean("token_gap_seconds")
        return cls(sum(ended.values()), errors, ttft, itl)


class Throughput(msgspec.Struct):
    seconds: float
    """The span of the rates, and of `recent`."""
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    recent: Outcomes
    since_start: Outcomes

    @classmethod
    def between(cls, before: Counters, after: Counters) -> "Throughput":
        seconds, nothing = after.read_at - before.read_at, Counters(0.0, {}, {})
        if any(n > after.ended.get(status, 0) for status, n in before.ended.items()):
            before = nothing  # The router has restarted.
        return cls(
            seconds,
            _growth(before, after, "prompt_tokens_total") / seconds,
            _growth(before, after, "output_tokens_total") / seconds,
            Outcomes.between(before, after),
            Outcomes.between(nothing, after),
        )


def _growth(before: Counters, after: Counters, name: str) -> float:
    return max(0.0, after.values.get(name, 0) - before.values.get(name, 0))


class Snapshot(msgspec.Struct):
    bottleneck: Role | None
    roles: dict[Role, RoleSummary]
    requests_open: int
    requests_queued: int
    workers: list[WorkerEntry]
    traffic: Throughput | None = None
    problem: str | None = None
    """Why no request can be served now, if none can."""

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
        self._readings: deque[Counters] = deque(maxlen=LIVE_READINGS)

    def close(self) -> None:
        self._http.close()

    def snapshot(self) -> Snapshot:
        """The first has no `traffic`, since a rate takes two readings."""
        listing, ready = self._get("/workers"), self._get("/ready", also=503)
        try:
            workers = msgspec.json.decode(listing.content, type=list[WorkerEntry])
            counters = Counters.parse(self._get("/metrics").text)
            counts = [int(counters.values[f"requests_{name}"]) for name in ("open", "queued")]
            snapshot = Snapshot.of(workers, *counts)
            if ready.is_error:
                snapshot.problem = msgspec.json.decode(ready.content, type=Error).error.message
        except (msgspec.DecodeError, ValueError, KeyError):
            raise OSError(f"{self.url} does not answer like a Baton router") from None
        if self._readings:
            snapshot.traffic = Throughput.between(self._readings[0], counters)
        self._readings.append(counters)
        return snapshot

    def _get(self, path: str, also: int = 200) -> httpx.Response:
        try:
            response = self._http.get(path)
        except httpx.HTTPError as error:
            raise OSError(f"cannot reach {self.url}: {str(error) or repr(error)}") from None
        if (status := response.status_code) == 401:
            raise OSError("the admin key is missing or wrong: set --admin-key or $BATON_ADMIN_KEY")
        if status == 403:
            raise OSError("this router does not list its workers: start it with --admin-key")
        if status not in (200, also):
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
    pools = any(worker.pooling for worker in snapshot.workers)
    if not snapshot.roles["decode"].ready and not pools:
        return Text("No decode worker is ready, so requests wait.", "bold red")
    if snapshot.problem:
        return Text(f"Nothing can be served: {printable(snapshot.problem)}.", "bold red")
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
        if its.workers or not any(worker.pooling for worker in snapshot.workers)
    ]
    summary.append(f"requests: {snapshot.requests_open} open, {snapshot.requests_queued} queued")
    if up := [each.kv_store_up for each in snapshot.workers if each.kv_store_up is not None]:
        summary.append(f"KV store: {sum(up)} of {len(up)} workers reach it")
    summary += _traffic_lines(snapshot.traffic) if snapshot.traffic else []
    table = Table(box=None, pad_edge=False)
    for name in "Worker", "Role", "State":
        table.add_column(name, overflow="fold")
    for name in "Load", "Requests", "KV used", "KV tokens":
        table.add_column(name, justify="right")
    for worker in snapshot.workers:
        table.add_row(*map(plain, _cells(worker)), style=None if worker.ready else "red")
    problems = [plain(f"{w.address}: {w.problem}") for w in snapshot.workers if w.problem]
    return Group(verdict(snapshot), *map(Text, summary), Text(), table, *problems)


def _traffic_lines(traffic: Throughput) -> list[str]:
    def milliseconds(seconds: float | None) -> str:
        return "-" if seconds is None else f"{seconds * 1000:,.1f} ms"

    def describe(its: Outcomes) -> str:
        statuses = ", ".join(f"{count:,} with {status}" for status, count in its.errors.items())
        return (
            f"TTFT {milliseconds(its.ttft_seconds)}, ITL {milliseconds(its.itl_seconds)}, "
            f"errors {sum(its.errors.values()):,} of {its.requests:,}"
        ) + (f" ({statuses})" if statuses else "")

    prompt, output = traffic.prompt_tokens_per_second, traffic.output_tokens_per_second
    return [
        f"tokens/s: {prompt:,.0f} prompt, {output:,.0f} output",
        f"last {traffic.seconds:.0f} s: {describe(traffic.recent)}",
        f"since the start: {describe(traffic.since_start)}",
    ]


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
    """A single snapshot exits with 1 if nothing can be served."""
    console = Console()
    in_terminal = sys.stdout.isatty() and console.is_interactive
    with closing(RouterClient(settings.url, settings.admin_key)) as router:
        snapshot = router.snapshot()
        if in_terminal and not (settings.once or settings.json):
            live = Live(render(snapshot), console=console, auto_refresh=False)
            with suppress(KeyboardInterrupt), live:
                _follow(router, live)
            return
        time.sleep(REFRESH_SECONDS)
        snapshot = router.snapshot()
    if settings.json:
        print(msgspec.json.encode(snapshot).decode())
    else:
        (console if in_terminal else Console(width=PIPE_WIDTH)).print(render(snapshot))
    if snapshot.problem:
        raise Exit(1)


def _follow(router: RouterClient, live: Live) -> None:
    while True:
        live.refresh()
        time.sleep(REFRESH_SECONDS)
        try:
            live.update(render(router.snapshot()))
        except OSError as error:  # A router may be restarting, and old figures would mislead.
            live.update(plain(f"{error}. Trying again"))
