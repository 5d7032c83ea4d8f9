"""The routes."""

import time
from collections.abc import Awaitable

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from router.api.calls import openai_reader
from router.api.errors import ApiError
from router.api.formats import Json
from router.api.generation import Endpoint, Service
from router.api.headers import with_request_ids
from router.api.schema import ChatRequest, CompletionRequest
from router.cluster.discovery import Discovery, Target
from router.core.fleet import Fleet
from router.metrics import Metrics


def build_app(service: Service, fleet: Fleet, discovery: Discovery, metrics: Metrics) -> ASGIApp:
    app = FastAPI(
        openapi_url=None, exception_handlers={ApiError: _on_error, HTTPException: _on_error}
    )
    endpoints = {
        "/v1/chat/completions": Endpoint(service, openai_reader(ChatRequest)),
        "/v1/completions": Endpoint(service, openai_reader(CompletionRequest)),
    }
    for path, endpoint in endpoints.items():
        app.router.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]
    _add_models(app, service, fleet)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/ready")
    async def ready() -> Response:
        if problem := service.not_ready():
            raise ApiError(503, problem, code="unavailable")
        return JSONResponse({"status": "ready"})

    @app.get("/metrics")
    async def render_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/workers")
    async def workers(request: Request) -> Response:
        service.keys.check_admin(request.scope)
        return JSONResponse([_describe(target, fleet) for target in discovery.targets.values()])

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Generating requests skip FastAPI's layers, which they do not use and would wait for."""
        endpoint = endpoints.get(scope["path"]) if scope["method"] == "POST" else None
        return (endpoint or app)(scope, receive, send)

    return with_request_ids(route)


def _add_models(app: FastAPI, service: Service, fleet: Fleet) -> None:
    created = int(time.time())

    def cards() -> dict[str, Json]:
        return {
            key.name: {
                "id": key.name,
                "object": "model",
                "created": created,
                "owned_by": "baton",
                "max_model_len": fleet.limits(key).max_model_len,
            }
            for key in sorted({worker.model for worker in fleet.serving("decode")})
        }

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.keys.check_client(request.scope)
        if problem := fleet.not_ready():
            raise ApiError(503, problem, code="unavailable")
        return JSONResponse({"object": "list", "data": list(cards().values())})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        service.keys.check_client(request.scope)
        if card := cards().get(name):
            return JSONResponse(card)
        raise ApiError(404, f"the model {name!r} is not served here", "model", "model_not_found")


def _describe(target: Target, fleet: Fleet) -> Json:
    entry = {"address": str(target.address), "role": target.role}
    worker = fleet.workers.get(str(target.address))
    if worker is None or worker.info.role != target.role:
        return entry | {"ready": False, "state": "absent", "problem": target.problem}
    state: str = worker.state
    if state == "ready":
        state = "retired" if worker.retired else "slow" if worker.slow_until else state
    return entry | {
        "ready": worker in fleet.serving(target.role),
        "state": state,
        "instance": f"{worker.info.instance:016x}",
        "model": worker.model.name,
        "checkpoint": worker.model.checkpoint,
        "kv_tokens_total": worker.info.kv_tokens_total,
        "requests": len(worker.attempts),
        "other_routers_requests": worker.foreign_requests,
    }


async def _on_error(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
