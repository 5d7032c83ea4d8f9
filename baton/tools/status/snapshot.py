"""Asks a router about its fleet, and finds the bottleneck by the rule of --auto-balance."""

import ssl
from statistics import fmean
from typing import get_args

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from common.wire.info import Role
from router.core.balance import bottleneck

TIMEOUT_SECONDS = 5.0


class Entry(msgspec.Struct):
    """Of `GET /workers`. An absent worker has no figures."""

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
    """The mean of those that are ready."""


class Snapshot(msgspec.Struct):
    bottleneck: Role | None
    roles: dict[Role, RoleSummary]
    requests_open: int
    requests_queued: int
    workers: list[Entry]

    @classmethod
    def of(cls, workers: list[Entry], requests_open: int, requests_queued: int) -> "Snapshot":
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
            workers = msgspec.json.decode(listing.content, type=list[Entry])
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
    """The scheme may be left out, and the /v1 of a client's base URL left on."""
    problem = ValueError("give the router's URL as http://host:port, without credentials or query")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        raise problem from None
    extras = url.userinfo or url.query or url.fragment
    if url.scheme not in ("http", "https") or not url.host or extras or (url.port or 0) > 65535:
        raise problem
    return str(url).rstrip("/").removesuffix("/v1")
