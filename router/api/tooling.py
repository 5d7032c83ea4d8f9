"""Routes that tools for SGLang and vLLM expect: probes, the version, and aborting requests."""

import asyncio
import time
from contextlib import suppress

from fastapi import FastAPI, Request
from msgspec import Struct
from starlette.responses import Response

from common.wire.info import own_version
from common.wire.messages import FinishReason, Logprobs, Pooling, Sampling
from router.api.aborts import AbortRequest
from router.api.generation import GenerationHandler
from router.api.http.access_log import CLIENT_LEFT
from router.api.http.body import check_structure, decode, read_body
from router.cluster.discovery import Discovery
from router.cluster.driver import Driver
from router.core.actions import AbortReason
from router.core.sequence import ModelKey, RoutedSequence
from router.errors import ApiError, ClientLeft, Unavailable, json_response

PROBE_SECONDS = 20.0
"""How long /health_generate waits for its tokens, as in SGLang."""
RECENT_SECONDS = 2.0
"""A token that is at most so old shows that the fleet generates. So the route, which needs no key,
adds no work to a busy fleet and little to an idle one."""
MAX_ABORT_BYTES = 1 << 16


class ProbeReply(Struct):
    status: str


class Version(Struct):
    version: str


class Tooling:
    def __init__(self, handler: GenerationHandler, driver: Driver, discovery: Discovery) -> None:
        self._handler, self._driver, self._discovery = handler, driver, discovery
        self._version = Version(own_version())
        self._probe: asyncio.Task[str | None] | None = None

    def add_routes(self, app: FastAPI) -> None:
        app.get("/health")(self.health)
        app.get("/ready")(self.ready)
        app.api_route("/ping", methods=["GET", "POST"])(self.ready)
        app.get("/health_generate")(self.health_generate)
        app.get("/version")(self.version)
        app.get("/tokenizer_info")(self.tokenizer_info)
        app.post("/abort_request")(self.abort_request)

    async def health(self) -> Response:
        return json_response(ProbeReply("ok"))

    async def ready(self) -> Response:
        if problem := self._handler.not_ready():
            raise Unavailable(problem)
        return json_response(ProbeReply("ready"))

    async def health_generate(self) -> Response:
        """Callers that come while a probe runs share it."""
        await self.ready()
        if not self._probe and not self._seems_well():
            self._probe = asyncio.create_task(self._run_probe(self._model()))
        if self._probe and (problem := await asyncio.shield(self._probe)):
            raise Unavailable(problem)
        return json_response(ProbeReply("ok"))

    async def version(self) -> Response:
        return json_response(self._version)

    async def tokenizer_info(self, request: Request) -> Response:
        self._handler.keys.check_client(request.scope)
        return json_response(self._discovery.models[self._model()].tokenizer_info)

    async def abort_request(self, request: Request) -> Response:
        """Either key may abort one request, and only the admin's all of them."""
        keys, scope = self._handler.keys, request.scope
        try:
            keys.check_client(scope)
        except ApiError:
            if keys.admin is None:
                raise
            keys.check_admin(scope)
        try:
            body = await read_body(scope, request.receive, MAX_ABORT_BYTES)
        except ClientLeft:
            return Response(status_code=CLIENT_LEFT)
        check_structure(body)
        if (order := decode(body, AbortRequest)).abort_all:
            keys.check_command(scope)
        self._handler.aborts.abort(order)
        return json_response(ProbeReply("ok"))

    def _model(self) -> ModelKey:
        """Of several, the one whose name sorts first. In a pause no worker answers."""
        fleet = self._driver.fleet
        if not (models := {worker.model for worker in fleet.answering() or fleet.workers.values()}):
            raise Unavailable(fleet.why_no_decoder())
        return min(models)

    def _seems_well(self) -> bool:
        """A weight update holds requests back, which is no fault."""
        recent = time.monotonic() - self._driver.last_token_at < RECENT_SECONDS
        return recent or bool(self._driver.fleet.updating)

    async def _run_probe(self, model: ModelKey) -> str | None:
        """Generates two tokens, since the first would need no decode worker."""
        sequence, listener = RoutedSequence(model, [0], 2, Sampling()), _ProbeListener()
        if self._discovery.models[model].pooling:
            sequence = RoutedSequence(model, [0], 1, Sampling(pooling=Pooling()))
        try:
            self._driver.submit_all({sequence: listener}, None)
            with suppress(TimeoutError):
                return await asyncio.wait_for(listener.problem, PROBE_SECONDS)
            return None if self._seems_well() else f"no token came within {PROBE_SECONDS:g} s"
        finally:
            self._driver.cancel(sequence)
            self._probe = None


class _ProbeListener:
    def __init__(self) -> None:
        self.problem: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    def on_token(
        self, token: int | None, logprobs: Logprobs | None, finish: FinishReason | None
    ) -> bool:
        if finish and not self.problem.done():
            self.problem.set_result(None)
        return not finish

    def on_abort(self, reason: AbortReason, detail: str) -> None:
        if not self.problem.done():
            self.problem.set_result(detail)
