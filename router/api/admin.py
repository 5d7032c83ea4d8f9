"""The operator's routes: list, add, drain, switch and remove workers, and flush their caches."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import get_args

import msgspec
from fastapi import FastAPI, Request
from starlette.responses import Response

from common.wire.address import Address
from common.wire.info import Role
from router.api.http.keys import Keys
from router.api.request.schema import JsonObject
from router.cluster.discovery import Discovery, Target, Unusable
from router.core.balance import Balancer
from router.core.fleet import Fleet
from router.core.worker import Worker
from router.errors import ApiError, BadField, Problem, Unavailable, json_response

SETTLE_SECONDS = 60.0
"""How long an answer waits for the change to show. Then it is a 202, and the change goes on."""
POLL_SECONDS = 0.02
NAMED_FAILURES = 3
BALANCE_POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class Flushed(msgspec.Struct, omit_defaults=True):
    """If any worker failed, the status is 503 and there is an `error`."""

    flushed: list[str]
    failed: dict[str, str]
    error: Problem | None = None


class Admin:
    def __init__(self, keys: Keys, fleet: Fleet, discovery: Discovery) -> None:
        self._keys, self._fleet, self._discovery = keys, fleet, discovery
        self._leaving: Counter[str] = Counter()
        """Workers that are being taken away, which the fleet may not show yet."""

    def add_routes(self, app: FastAPI) -> None:
        app.get("/workers")(self.workers)
        app.put("/workers/{name}")(self.add)
        app.delete("/workers/{name}")(self.remove)
        app.post("/workers/{name}/drain")(self.drain)
        app.post("/workers/{name}/resume")(self.resume)
        app.post("/workers/{name}/role/{role}")(self.switch)
        app.api_route("/flush_cache", methods=["GET", "POST"])(self.flush_cache)

    async def workers(self, request: Request) -> Response:
        self._keys.check_admin(request.scope)
        return json_response(list(map(self._describe, self._discovery.targets.values())))

    async def add(self, request: Request, name: str) -> Response:
        address = self._parse(request, name)
        try:
            address = await self._discovery.add(address)
        except Unusable as error:
            raise ApiError(400, f"cannot add {address}: {error}", code="unusable_worker") from None
        return await self._answer_when(address, lambda w: w is not None and w.state != "connecting")

    async def remove(self, request: Request, name: str) -> Response:
        address = self._find(request, name, "force")
        with self._taking_away(request, address):
            self._discovery.remove(address)
            return await self._answer_when(address, lambda worker: self._target(address) is None)

    async def drain(self, request: Request, name: str) -> Response:
        address = self._find(request, name, "force", "seconds")
        with self._taking_away(request, address):
            await self._command(address, f"/drain?{_seconds(request)}")
            return await self._answer_when(address, lambda w: not w or not (w.ready or w.requests))

    async def resume(self, request: Request, name: str) -> Response:
        address = self._find(request, name)
        await self._command(address, "/resume")
        return await self._answer_when(address, lambda worker: worker is not None and worker.ready)

    async def switch(self, request: Request, name: str, role: str) -> Response:
        address = self._find(request, name, "force", "seconds")
        if role not in get_args(Role):
            raise BadField("role", "the role must be prefill or decode")
        with self._taking_away(request, address) if role == "prefill" else nullcontext():
            await self._command(address, f"/role?to={role}&{_seconds(request)}")
            return await self._answer_when(
                address, lambda w: bool(w and w.ready and w.info.role == role)
            )

    async def flush_cache(self, request: Request) -> Response:
        """Workers tell every router that their caches are empty, so only one needs to ask."""
        self._keys.check_command(request.scope)
        addresses, command = self._discovery.addresses, self._discovery.command
        problems = await asyncio.gather(*(command(a, "/flush_cache") for a in addresses))
        outcomes = dict(zip(map(str, addresses), problems, strict=True))
        failed = {address: problem for address, problem in outcomes.items() if problem}
        reply = Flushed([address for address in outcomes if address not in failed], failed)
        if failed or not outcomes:
            named = "; ".join([f"{a}: {problem}" for a, problem in failed.items()][:NAMED_FAILURES])
            message = f"{len(failed)} of {len(outcomes)} workers were not flushed ({named})"
            error = Unavailable(message if failed else "no worker is known")
            reply.error = error.problem
        # Without the header, a proxy may answer the next GET itself.
        return json_response(reply, 503 if reply.error else 200, {"cache-control": "no-store"})

    async def keep_balanced(self, period: float) -> None:
        """Switch workers' roles as the balancer proposes, for --auto-balance."""
        balancer, fleet = Balancer(period), self._fleet
        while True:
            await asyncio.sleep(BALANCE_POLL_SECONDS)
            ready = [w for w in fleet.workers.values() if w.ready and not fleet.updating]
            if not (switch := balancer.review(ready, time.monotonic())):
                continue
            address, role = switch.worker.address, switch.role
            log.info("%s is the bottleneck, so worker %s is switched to it", role, address)
            # A short drain, so that the next decision counts the worker in its new role.
            path = f"/role?to={role}&seconds={period / 3}"
            if problem := await self._discovery.command(Address.parse(address), path):
                log.error("cannot switch worker %s: %s", address, problem)

    def _parse(self, request: Request, name: str, *options: str) -> Address:
        self._keys.check_change(request.scope)
        if unknown := sorted(request.query_params.keys() - set(options)):
            raise ApiError(400, f"this route takes no {unknown[0][:50]!r}")
        try:
            return Address.parse(name[:300])
        except ValueError as error:
            raise ApiError(400, str(error)) from None

    def _find(self, request: Request, name: str, *options: str) -> Address:
        address = self._parse(request, name, *options)
        if not self._target(address):
            raise ApiError(404, f"{address} is not among the addresses of GET /workers")
        return address

    def _target(self, address: Address) -> Target | None:
        targets = self._discovery.targets
        return targets.get(("prefill", address)) or targets.get(("decode", address))

    @contextmanager
    def _taking_away(self, request: Request, address: Address) -> Iterator[None]:
        """Refuse to take the last decode worker out of service, unless that is forced."""
        force = request.query_params.get("force", "false")
        if force not in ("true", "false"):
            raise BadField("force", "force must be true or false")
        decoders = [w.address for w in self._fleet.answering() if not self._leaving[w.address]]
        if force == "false" and decoders == [str(address)]:
            message = f"{address} is the last decode worker: add another, or send ?force=true"
            raise ApiError(409, message, code="last_decode_worker")
        self._leaving += Counter([str(address)])
        try:
            yield
        finally:
            self._leaving -= Counter([str(address)])

    async def _command(self, address: Address, path: str) -> None:
        if problem := await self._discovery.command(address, path):
            raise ApiError(502, f"worker {address} did not obey: {problem}", code="worker_failed")

    async def _answer_when(
        self, address: Address, done: Callable[[Worker | None], bool]
    ) -> Response:
        deadline = time.monotonic() + SETTLE_SECONDS
        while not (settled := done(self._fleet.workers.get(str(address)))):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(POLL_SECONDS)
        target = self._target(address)
        entry = self._describe(target) if target else {"address": str(address), "state": "removed"}
        return json_response(entry, 200 if settled else 202)

    def _describe(self, target: Target) -> JsonObject:
        entry: JsonObject = {"address": str(target.address), "role": target.role}
        worker = self._fleet.workers.get(str(target.address))
        if worker is None or worker.info.listed_as != target.role:
            return entry | {"ready": False, "state": "absent", "problem": target.problem}
        unpaired = self._fleet.snapshot.unpaired
        if problem := self._fleet.why_outdated(worker) or unpaired.get(worker.address):
            entry["problem"] = problem
        if worker.adapters.slots:
            entry["adapters"] = [each.name for each in worker.adapters.named if each.digest]
            if worker.adapter_problem and self._fleet.adapters.missed_by(worker):
                entry.setdefault("problem", worker.adapter_problem)
        if worker.info.pooling:
            entry["pooling"] = True
        state: str = worker.state
        if state != "sick" and (worker.closing or worker.outdated):
            state = "updating" if worker.closing else "outdated"
        elif state == "ready":
            state = "paused" if worker.held else state
            state = "retired" if worker.retired else "slow" if worker.slow_until else state
        return entry | {
            "role": worker.info.role,
            "ready": worker in self._fleet.serving(worker.info.role),
            "state": state,
            "instance": f"{worker.info.instance:016x}",
            "model": worker.model.name,
            "checkpoint": worker.model.checkpoint,
            "weight_version": worker.model.version,
            "load": round(worker.load, 3),
            "kv_tokens_total": worker.info.kv_tokens_total,
            "kv_tokens_used": min(worker.kv_tokens, worker.info.kv_tokens_total),
            "requests": len(worker.attempts),
            "other_routers_requests": worker.foreign_requests,
            "cached_pages": len(worker.cache.keys),
            "kv_store_up": worker.store is not None if worker.has_store else None,
        }


def _seconds(request: Request) -> str:
    """The `seconds` to pass on, as a query. Without it the worker uses its --drain-timeout."""
    if "seconds" not in request.query_params:
        return ""
    try:
        seconds = float(request.query_params["seconds"])
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise BadField("seconds", "seconds must be a number from 0 up")
    return f"seconds={seconds:f}"
