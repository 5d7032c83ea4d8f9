"""The life of a request that needs a model, from its first byte to its last."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import Any, Generic, Protocol, TypeVar

from starlette.types import Receive, Scope, Send

from common.telemetry.spans import Tracer
from common.wire.adapters import Adapter
from common.wire.messages import Origin
from router.api.aborts import Aborts
from router.api.answers import Answer
from router.api.http.access_log import CLIENT_LEFT, add_to_log_line
from router.api.http.admission import Admission, Reservation
from router.api.http.body import check_structure, read_body
from router.api.http.connection import Connection
from router.api.http.headers import request_id, trace_headers
from router.api.http.keys import Keys
from router.api.http.turns import Turns
from router.api.prompts import Preparer, Prompt, ServedModel, wrong_route
from router.api.request.media import fetch_media
from router.api.request.schema import AnyRequest
from router.cluster.discovery import Discovery
from router.cluster.driver import TICK_SECONDS, Driver
from router.core.sequence import ModelKey
from router.errors import ApiError, ClientLeft, ShuttingDown, Unavailable, json_response
from router.media.fetching import Fetcher
from router.metrics import Metrics
from router.settings import RouterSettings
from router.store.base import Store

Parsed = TypeVar("Parsed")


@dataclass(frozen=True, slots=True)
class Call:
    """What a route makes of a body. From here on, all generating routes work alike."""

    requests: list[AnyRequest]
    """The body as chat or completion requests. All name the same model."""
    answer: Callable[[list[Prompt], Connection], Answer]
    names: Mapping[str, str] = field(default_factory=dict)
    """For errors: what the client calls a field of `requests`, where that differs."""
    pooled: Callable[[ServedModel, Event], list[Prompt]] | None = None
    """Makes the prompts of a route that wants vectors. `requests` then only count them."""


@dataclass(frozen=True)
class NeedsStore(Generic[Parsed]):
    """What a route makes of a body that it cannot finish reading without the store."""

    load: Callable[[Store, int], Awaitable[bytes]]
    """Fetches the JSON that the body refers to, up to so many bytes."""
    read: Callable[[bytes], Parsed]
    """Takes that JSON."""


Reader = Callable[[bytes], Parsed | NeedsStore[Parsed]]
"""Parses a body whose nesting has been checked, or raises ApiError."""


class Query(Protocol):
    """A request that a model's tokenizer answers, with no worker."""

    model: str | None

    def run(self, model: ServedModel, abandoned: Event) -> object:
        """The answer's JSON. May run on any thread."""


class GenerationHandler:
    def __init__(
        self,
        settings: RouterSettings,
        driver: Driver,
        discovery: Discovery,
        metrics: Metrics,
        tracer: Tracer | None,
        store: Store,
        aborts: Aborts,
    ) -> None:
        self.store, self.aborts = store, aborts
        self.keys = Keys(settings.api_key, settings.admin_key, settings.host)
        self.admission = Admission(settings.max_requests, settings.max_open_bytes)
        self.draining = False
        """While set, new requests are refused."""
        self._stopped = False
        self._settings = settings
        self._driver = driver
        self._discovery = discovery
        self._metrics = metrics
        self._tracer = tracer
        self._turns, self._preparer = Turns(), Preparer()
        self._fetcher = Fetcher(settings.allowed_media_domains or [], settings.media_limits)

    def not_ready(self) -> str | None:
        """Requests wait out a weight update, so a load balancer should go on sending them."""
        if self.draining:
            return "the router is shutting down"
        return None if self._driver.fleet.updating else self._driver.fleet.not_ready()

    def stop(self) -> None:
        """End every open request with an error."""
        self.draining = self._stopped = True
        for answer in self.aborts.running:
            answer.end(ShuttingDown())
            self._cancel(answer)

    async def generate(
        self, read: Reader[Call], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Serve one request to a generating route: read, tokenize, submit, and send the answer."""
        record, status = RequestRecord(scope, self._metrics, self._tracer), 500
        try:
            with self._admit(scope) as reservation, self._metrics.open.track_inprogress():
                body = await self._read_body(reservation, scope, receive)
                answer = await self._prepare(read, body, reservation, Connection.of(scope))
                try:
                    record.prepared(answer)
                    error = await self._run_to_end(answer, record, send)
                    error = error or await answer.save(self.store)
                    await answer.conclude(error, scope, receive, send)
                    record.answered(answer)
                finally:
                    # Breaks a reference cycle, so that the memory is freed at once.
                    answer.choices.clear()
                status = error.status if error else 200
        except ApiError as refusal:
            status = refusal.status
            await refusal.response()(scope, receive, send)
        except ClientLeft:
            status = CLIENT_LEFT
        finally:
            record.end(status)

    async def query(self, read: Reader[Query], scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._admit(scope) as reservation:
                body = await self._read_body(reservation, scope, receive)
                client = Connection.of(scope)
                query, size = await self._parse(read, body, reservation, client)
                model = await self._wait_for_model(query.model, client, needs_worker=False)
                result = await self._preparer.tokenize(partial(query.run, model), size, client)
                await json_response(result)(scope, receive, send)
        except ApiError as refusal:
            await refusal.response()(scope, receive, send)
        except ClientLeft:
            pass

    def _admit(self, scope: Scope) -> Reservation:
        self.keys.check_client(scope)
        if self.draining:
            raise ShuttingDown()
        return Reservation(self.admission)

    async def _read_body(self, reservation: Reservation, scope: Scope, receive: Receive) -> bytes:
        body = await read_body(scope, receive, self._settings.max_body_bytes, reservation.add_bytes)
        await self._turns.wait()
        check_structure(body)
        return body

    async def _parse(
        self, read: Reader[Parsed], body: bytes, reservation: Reservation, client: Connection
    ) -> tuple[Parsed, int]:
        """The request and its size. What it takes from the store counts as part of its body."""
        parsed = await self._preparer.read(read, body, client)
        if not isinstance(parsed, NeedsStore):
            return parsed, len(body)
        stored = await parsed.load(self.store, self._settings.max_body_bytes - len(body))
        reservation.add_bytes(len(stored))
        check_structure(stored, "the stored conversation")
        return await self._preparer.read(parsed.read, stored, client), len(body) + len(stored)

    async def _prepare(
        self, read: Reader[Call], body: bytes, reservation: Reservation, client: Connection
    ) -> Answer:
        call, size = await self._parse(read, body, reservation, client)
        try:
            count = sum(request.prompt_count() * (request.n or 1) for request in call.requests)
            blamed = "n" if any((request.n or 1) > 1 for request in call.requests) else "prompt"
            reservation.add_choices(count, blamed)
            model = await self._wait_for_model(call.requests[0].model, client)
            if call.pooled:
                prompts = await self._preparer.tokenize(partial(call.pooled, model), size, client)
            elif model.text.pooling:
                raise wrong_route(model, "does not generate")
            else:
                media = model.text.media, self._fetcher, reservation.add_bytes
                size += await fetch_media(call.requests, *media)
                prompts = await self._preparer.prepare(call.requests, size, model, client)
            if count > 1:
                reservation.add_copies(sum(map(Prompt.copied_bytes, prompts)))
        except ApiError as error:
            raise error.renamed(call.names) from None
        await self._driver.hash_prompts([prompt.sequence for prompt in prompts])
        if self._stopped:
            raise ShuttingDown()
        return call.answer(prompts, client)

    async def _wait_for_model(
        self, asked: str | None, client: Connection, needs_worker: bool = True
    ) -> ServedModel:
        fleet, wait = self._driver.fleet, self._settings.worker_wait
        deadline = time.monotonic() + wait
        while True:
            name, adapter = asked and self._discovery.model_names.get(asked, asked), None
            if asked not in self._discovery.model_names:
                name, adapter = fleet.adapters.resolve(asked) or (name, None)
            if not needs_worker and (key := fleet.paused_model(name)):
                return self._served(key, adapter)
            problem = fleet.not_ready()
            overdue = time.monotonic() >= deadline and not fleet.updating
            # Rather than fail for want of a prefill worker, do without one.
            if not problem or (overdue and fleet.serving("decode") and not fleet.mismatch()):
                if key := fleet.choose_model(name):
                    return self._served(key, adapter)
                if name not in self._discovery.model_names:
                    names = [*sorted(self._discovery.model_names), *fleet.adapters.names()[:20]]
                    known = ", ".join(names)
                    message = f"the model {name!r} is not served here: use {known}"
                    raise ApiError(404, message, "model", "model_not_found")
                problem = fleet.why_no_decoder(name)
            if fleet.mismatch() and not fleet.updating:
                raise Unavailable(problem)
            if overdue:
                raise Unavailable(f"{problem}, after a wait of {wait:g} s")
            await asyncio.sleep(TICK_SECONDS)
            if client.closed.done():
                raise ClientLeft
            if self._stopped:
                raise ShuttingDown()

    def _served(self, key: ModelKey, adapter: Adapter | None) -> ServedModel:
        fleet, text = self._driver.fleet, self._discovery.models[key]
        return ServedModel(key, text, fleet.limits(key), fleet.adapters.served(key.name), adapter)

    async def _run_to_end(
        self, answer: Answer, record: "RequestRecord", send: Send
    ) -> ApiError | None:
        # The workers' orders leave before a stream's status. But if the client has an earlier
        # answer left to read, sending the status may wait, and tokens would overtake it.
        if status_first := answer.client.is_behind:
            await answer.begin(send)
        if answer.client.closed.done():
            raise ClientLeft
        try:
            listeners = {choice.sequence: choice for choice in answer.choices}
            self._driver.submit_all(listeners, record.parent)
            if not status_first:
                await answer.begin(send)
            self.aborts.watch(answer, record.arrived)
            record.submitted(answer)
            endings: list[asyncio.Future[Any]] = [answer.ended, answer.client.closed]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.aborts.forget(answer)
            self._metrics.cached_tokens.inc(answer.cached_tokens)
            self._cancel(answer)
        if not answer.ended.done():
            raise ClientLeft
        return answer.ended.result()

    def _cancel(self, answer: Answer) -> None:
        # Last first, or each cancellation would make room for a queued choice to start.
        for choice in reversed(answer.choices):
            self._driver.cancel(choice.sequence)


class RequestRecord:
    """A generating request's metrics, log line and root span."""

    def __init__(self, scope: Scope, metrics: Metrics, tracer: Tracer | None) -> None:
        self._scope, self._path = scope, scope["path"]
        self._metrics, self._tracer = metrics, tracer
        self._root = tracer.begin(f"POST {self._path}", trace_headers(scope)) if tracer else None
        self.arrived = time.monotonic()
        self.parent = self._root.parent if self._root else None
        self.origin = Origin(request_id(scope), self.parent.trace_id if self.parent else "")
        self._prepare_seconds = 0.0
        self._tokens: dict[str, int] = {}

    def prepared(self, answer: Answer) -> None:
        for choice in answer.choices:
            choice.sequence.origin = self.origin
        self._prepare_seconds = time.monotonic() - self.arrived
        if self._tracer and self.parent:
            self._tracer.record("prepare", self.parent, self._prepare_seconds, {})

    def submitted(self, answer: Answer) -> None:
        self._metrics.prepare.observe(self._prepare_seconds)
        self._metrics.prompt_tokens.inc(answer.prompt_tokens)

    def answered(self, answer: Answer) -> None:
        metrics, now = self._metrics, time.monotonic()
        metrics.duration.observe(now - self.arrived)
        tokens = max(choice.tokens for choice in answer.choices)
        if tokens:
            metrics.ttft.observe(ttft := answer.first_token_at - self.arrived)
            add_to_log_line(self._scope, ttft=round(ttft, 4))
        if tokens > 1:
            metrics.itl.observe((now - answer.first_token_at) / (tokens - 1))
        self._tokens = {
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": answer.cached_tokens,
            "output_tokens": answer.tokens,
        }

    def end(self, status: int) -> None:
        """An error's message is left out, since it may quote the request."""
        self._metrics.requests.labels(status).inc()
        origin, failed = self.origin, status >= 500
        add_to_log_line(self._scope, trace_id=origin.trace_id, status=status, **self._tokens)
        if self._root:
            attributes: dict[str, str | int] = {
                "http.request.method": "POST",
                "http.route": self._path,
                "http.response.status_code": status,
                "baton.request_id": origin.request_id,
                **{f"baton.{name}": count for name, count in self._tokens.items()},
            }
            self._root.end(attributes, f"status {status}" if failed else None)
