"""The life of a generating request, from its first byte to its last."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from starlette.types import Receive, Scope, Send

from router.api.answers import Answer, StreamedAnswer, WholeAnswer
from router.api.body import Place, check_structure, decode
from router.api.connection import Connection
from router.api.errors import ApiError, ClientLeft, ShuttingDown
from router.api.formats import Format
from router.api.keys import Keys
from router.api.prompts import AnyRequest, make_sequence
from router.api.schema import refuse_unsupported
from router.cluster.discovery import Discovery
from router.cluster.driver import TICK_SECONDS, Driver
from router.core.admission import Admission
from router.core.sequence import ModelKey, Sequence
from router.metrics import Metrics
from router.settings import RouterSettings

INLINE_BYTES = 4096
"""Up to this size, tokenizing delays other streams less than a thread would delay this one."""
TOKENIZER_THREADS = 4
CLIENT_LEFT = 499


@dataclass(frozen=True)
class Endpoint:
    """One generating route, as an ASGI application."""

    service: "Service"
    request: type[AnyRequest]
    format: type[Format]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.service.handle(self, scope, receive, send)


class Service:
    def __init__(
        self, settings: RouterSettings, driver: Driver, discovery: Discovery, metrics: Metrics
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
        self._answers: dict[Sequence, Answer] = {}
        self._tokenizers = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")

    def not_ready(self) -> str | None:
        return "the router is shutting down" if self.draining else self._driver.fleet.not_ready()

    def stop(self) -> None:
        """End every open request with an error."""
        self.draining = self._stopped = True
        for sequence, answer in self._answers.items():
            self._driver.cancel(sequence)
            answer.end(ShuttingDown())

    async def handle(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.keys.check_client(scope)
            if self.draining:
                raise ShuttingDown()
            with Place(self.admission) as place, self._metrics.open.track_inprogress():
                arrived = time.monotonic()
                body = await place.read_body(scope, receive, self._settings.max_body_bytes)
                client = Connection.of(scope)
                sequence, answer = await self._prepare(endpoint, body, client)
                await answer.begin(send)
                error = await self._generate(sequence, answer, client)
                await answer.conclude(scope, receive, send)
                status = error.status if error else 200
                self._observe(answer, arrived)
        except ApiError as refusal:
            status = refusal.status
            await refusal.response()(scope, receive, send)
        except ClientLeft:
            status = CLIENT_LEFT
        self._metrics.requests.labels(status).inc()

    async def _prepare(
        self, endpoint: Endpoint, body: bytes, client: Connection
    ) -> tuple[Sequence, Answer]:
        check_structure(body)
        request = decode(body, endpoint.request)
        refuse_unsupported(body)
        key = await self._wait_for_model(request.model, client)
        model, limits = self._discovery.models[key], self._driver.fleet.limits(key)
        if len(body) <= INLINE_BYTES or request.is_tokenized():
            sequence = make_sequence(request, key, model, limits)
        else:
            sequence = await asyncio.get_running_loop().run_in_executor(
                self._tokenizers, make_sequence, request, key, model, limits
            )
        if self._stopped:
            raise ShuttingDown()
        format = endpoint.format(key.name, model.pieces)
        if request.stream:
            return sequence, StreamedAnswer(request, sequence, format, client)
        return sequence, WholeAnswer(request, sequence, format)

    async def _wait_for_model(self, name: str | None, client: Connection) -> ModelKey:
        fleet, wait = self._driver.fleet, self._settings.worker_wait
        deadline = time.monotonic() + wait
        while True:
            problem = fleet.not_ready()
            if not problem:
                if key := fleet.choose_model(name):
                    return key
                if name not in self._discovery.model_names:
                    known = ", ".join(sorted(self._discovery.model_names))
                    message = f"the model {name!r} is not served here: use {known}"
                    raise ApiError(404, message, "model", "model_not_found")
                problem = f"no decode worker for {name} is ready"
            if fleet.mismatch():
                raise ApiError(503, problem, code="unavailable")
            if time.monotonic() >= deadline:
                raise ApiError(503, f"{problem}, after a wait of {wait:g} s", code="unavailable")
            await asyncio.sleep(TICK_SECONDS)
            if client.closed.done():
                raise ClientLeft
            if self._stopped:
                raise ShuttingDown()

    async def _generate(
        self, sequence: Sequence, answer: Answer, client: Connection
    ) -> ApiError | None:
        if client.closed.done():
            raise ClientLeft
        self._answers[sequence] = answer
        try:
            self._driver.submit(sequence, answer)
            self._metrics.prompt_tokens.inc(len(sequence.prompt))
            endings: list[asyncio.Future[Any]] = [answer.ended, client.closed]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._answers[sequence]
            self._driver.cancel(sequence)
        if not answer.ended.done():
            raise ClientLeft
        return answer.ended.result()

    def _observe(self, answer: Answer, arrived: float) -> None:
        now = time.monotonic()
        self._metrics.duration.observe(now - arrived)
        if answer.tokens:
            self._metrics.first_token.observe(answer.first_token_at - arrived)
        if answer.tokens > 1:
            self._metrics.token_gap.observe((now - answer.first_token_at) / (answer.tokens - 1))
