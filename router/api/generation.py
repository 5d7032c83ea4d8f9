"""The life of a request that needs a model, from its first byte to its last."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from threading import Event
from typing import Any, Protocol

import msgspec
from starlette.types import Receive, Scope, Send

from common.telemetry.traces import Parent, Tracer
from router.api.answers import Answer, json_response
from router.api.calls import Reader
from router.api.http.body import Place, check_structure
from router.api.http.connection import Connection
from router.api.http.errors import ApiError, ClientLeft, ShuttingDown
from router.api.http.keys import Keys
from router.api.http.record import Record
from router.api.preparation import Preparer
from router.api.prompts import Prompt, ServedModel
from router.cluster.discovery import Discovery
from router.cluster.driver import TICK_SECONDS, Driver
from router.core.admission import Admission
from router.metrics import Metrics
from router.settings import RouterSettings

CLIENT_LEFT = 499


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
    ) -> None:
        self.keys = Keys(settings.api_key, settings.admin_key)
        self.admission = Admission(settings.max_requests, settings.max_open_bytes)
        self.draining = False
        """While set, new requests are refused."""
        self._stopped = False
        self._settings = settings
        self._driver = driver
        self._discovery = discovery
        self._metrics = metrics
        self._tracer = tracer
        self._answers: set[Answer] = set()
        self._preparer = Preparer()

    def not_ready(self) -> str | None:
        """Requests wait out a weight update, so a load balancer should go on sending them."""
        if self.draining:
            return "the router is shutting down"
        return None if self._driver.fleet.updating else self._driver.fleet.not_ready()

    def stop(self) -> None:
        """End every open request with an error."""
        self.draining = self._stopped = True
        for answer in self._answers:
            answer.end(ShuttingDown())
            self._cancel(answer)

    async def generate(self, read: Reader, scope: Scope, receive: Receive, send: Send) -> None:
        record, status = Record(scope, self._metrics, self._tracer), 500
        try:
            with self._admit(scope) as place, self._metrics.open.track_inprogress():
                body = await self._read_body(place, scope, receive)
                answer = await self._prepare(read, body, place, Connection.of(scope))
                try:
                    record.prepared(answer)
                    await answer.begin(send)
                    error = await self._generate(answer, record.parent)
                    await answer.conclude(scope, receive, send)
                    record.answered(answer)
                finally:
                    answer.choices.clear()  # A cycle would wait for the garbage collector.
                status = error.status if error else 200
        except ApiError as refusal:
            status = refusal.status
            await refusal.response()(scope, receive, send)
        except ClientLeft:
            status = CLIENT_LEFT
        finally:
            record.end(status)

    async def query(
        self, read: Callable[[bytes], Query], scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            with self._admit(scope) as place:
                body = await self._read_body(place, scope, receive)
                client = Connection.of(scope)
                query = await self._preparer.read(read, body, client)
                model = await self._wait_for_model(query.model, client)
                result = await self._preparer.tokenize(partial(query.run, model), len(body), client)
                await json_response(msgspec.json.encode(result))(scope, receive, send)
        except ApiError as refusal:
            await refusal.response()(scope, receive, send)
        except ClientLeft:
            pass

    def _admit(self, scope: Scope) -> Place:
        self.keys.check_client(scope)
        if self.draining:
            raise ShuttingDown()
        return Place(self.admission)

    async def _read_body(self, place: Place, scope: Scope, receive: Receive) -> bytes:
        body = await place.read_body(scope, receive, self._settings.max_body_bytes)
        check_structure(body)
        return body

    async def _prepare(self, read: Reader, body: bytes, place: Place, client: Connection) -> Answer:
        call = await self._preparer.read(read, body, client)
        try:
            count = sum(request.prompt_count() * (request.n or 1) for request in call.requests)
            place.hold_choices(
                count, "n" if any((r.n or 1) > 1 for r in call.requests) else "prompt"
            )
            model = await self._wait_for_model(call.requests[0].model, client)
            prompts = await self._preparer.prepare(call.requests, len(body), model, client)
            if count > 1:
                place.hold_copies(sum(map(Prompt.copied_bytes, prompts)))
        except ApiError as error:
            raise error.renamed(call.names) from None
        await self._driver.hash_prompts(prompt.sequence for prompt in prompts)
        if self._stopped:
            raise ShuttingDown()
        return call.answer(model, prompts, client)

    async def _wait_for_model(self, name: str | None, client: Connection) -> ServedModel:
        fleet, wait = self._driver.fleet, self._settings.worker_wait
        deadline = time.monotonic() + wait
        while True:
            problem = fleet.not_ready()
            overdue = time.monotonic() >= deadline and not fleet.updating
            # Rather than fail for want of a prefill worker, do without one.
            if not problem or (overdue and fleet.serving("decode") and not fleet.mismatch()):
                if key := fleet.choose_model(name):
                    return ServedModel(key, self._discovery.models[key], fleet.limits(key))
                if name not in self._discovery.model_names:
                    known = ", ".join(sorted(self._discovery.model_names))
                    message = f"the model {name!r} is not served here: use {known}"
                    raise ApiError(404, message, "model", "model_not_found")
                problem = fleet.why_no_decoder(name)
            if fleet.mismatch() and not fleet.updating:
                raise ApiError(503, problem, code="unavailable")
            if overdue:
                raise ApiError(503, f"{problem}, after a wait of {wait:g} s", code="unavailable")
            await asyncio.sleep(TICK_SECONDS)
            if client.closed.done():
                raise ClientLeft
            if self._stopped:
                raise ShuttingDown()

    async def _generate(self, answer: Answer, parent: Parent | None) -> ApiError | None:
        if answer.client.closed.done():
            raise ClientLeft
        self._answers.add(answer)
        for choice in answer.choices:
            choice.sequence.has_stop_strings = bool(choice.prompt.request.stop_strings)
        try:
            self._driver.submit_all({choice.sequence: choice for choice in answer.choices}, parent)
            self._metrics.prompt_tokens.inc(answer.prompt_tokens)
            endings: list[asyncio.Future[Any]] = [answer.ended, answer.client.closed]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._answers.remove(answer)
            self._metrics.cached_tokens.inc(answer.cached_tokens)
            self._cancel(answer)
        if not answer.ended.done():
            raise ClientLeft
        return answer.ended.result()

    def _cancel(self, answer: Answer) -> None:
        # From the last, or each cancellation would make room for the next choice to start.
        for choice in reversed(answer.choices):
            self._driver.cancel(choice.sequence)
