"""A worker's HTTP routes. They are served from the first moment, while the model loads."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from common.wire.info import ModelFiles, Role, WorkerInfo
from common.wire.messages import SILENCE_SECONDS
from common.wire.secret import Secret
from common.worker.engine import Engine, Loop
from common.worker.http_server import HttpServer
from common.worker.lifecycle import Conflict, Drain
from common.worker.metrics import WorkerMetrics

Seconds = Annotated[float | None, Query(ge=0, allow_inf_nan=False)]


@dataclass
class Serving:
    """What exists once the worker is warmed up. A weight update replaces `info`."""

    engine: Engine
    loop: Loop
    info: WorkerInfo
    files: ModelFiles
    profile: Callable[[float, Path], None]
    drain_timeout: float
    metrics: WorkerMetrics


class WorkerHttp(HttpServer):
    def __init__(self, secret: Secret | None, profile_dir: Path | None) -> None:
        super().__init__(secret, self.health, self.ready, self.metrics)
        self.serving: Serving | None = None
        self._profile_dir, self._profiling = profile_dir, threading.Lock()
        guarded = APIRouter()
        for route in self.info, self.model, self.stats:
            guarded.get(f"/{route.__name__}")(route)
        for action in self.profile, self.flush_cache, self.drain, self.resume, self.role:
            guarded.post(f"/{action.__name__}")(action)
        self.add_routes(guarded)

    def describe(self) -> WorkerInfo:
        engine = self.started().engine
        # The engine changes its instance id last, so a new id never goes with an old role or info.
        instance = engine.lifecycle.instance
        role, info = engine.scheduler.role.name, self.started().info
        present = {"instance": instance, "role": role, "state": engine.lifecycle.state}
        started_as = None if role == info.role else info.role
        return msgspec.structs.replace(info, **present, started_as=started_as)

    async def health(self) -> Response:
        if serving := self.serving:
            if serving.loop.stalled:
                raise HTTPException(503, "the engine loop has stalled")
            if fault := serving.engine.lifecycle.fault:
                raise HTTPException(503, fault)
        return _json({"status": "ok"})

    async def ready(self) -> Response:
        await self.health()
        # A paused worker must stay in its Service, or routers could not have it continue.
        if (state := self.started().engine.lifecycle.state) not in ("ready", "paused"):
            raise HTTPException(503, state)
        return _json({"status": state})

    async def metrics(self) -> Response:
        text = generate_latest(self.serving.metrics) if self.serving else b""
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def info(self) -> Response:
        return _json(self.describe())

    async def model(self) -> Response:
        body = msgspec.msgpack.encode(self.started().files)
        return Response(body, media_type="application/msgpack")

    async def stats(self) -> Response:
        scheduler = self.started().engine.scheduler
        return _json({"role": scheduler.role.name} | scheduler.stats())

    def flush_cache(self) -> Response:
        engine, cleared = self.started().engine, Future[bool]()

        def flush(now: float) -> None:
            engine.lifecycle.flush_cache()
            if store := engine.scheduler.pool.store:
                store.clear(cleared.set_result)
            else:
                cleared.set_result(True)

        self.on_loop(flush)
        if not wait([cleared], SILENCE_SECONDS).done or not cleared.result():
            raise HTTPException(503, "the KV store does not answer, and is emptied when it does")
        return _json({"status": "ok"})

    def drain(self, seconds: Seconds = None) -> Response:
        """Unlike on SIGTERM, the process stays."""
        lifecycle, grace = self.started().engine.lifecycle, self._grace(seconds)
        return self._obey(lambda now: lifecycle.set_drain(Drain(now + grace)))

    def resume(self) -> Response:
        lifecycle = self.started().engine.lifecycle
        return self._obey(lambda now: lifecycle.set_drain(None))

    def role(self, to: Role, seconds: Seconds = None) -> Response:
        """Drains first. Several routers may ask for the same switch, which does no harm."""
        lifecycle, grace = self.started().engine.lifecycle, self._grace(seconds)
        return self._obey(lambda now: lifecycle.switch_role(to, secrets.randbits(63), now + grace))

    def profile(self, seconds: Annotated[float, Query(gt=0, le=60)] = 1.0) -> Response:
        serving = self.started()
        if not self._profile_dir:
            raise HTTPException(403, "start the worker with --profile-dir to take profiles")
        if not self._profiling.acquire(blocking=False):
            raise HTTPException(409, "a profile is being taken")
        try:
            self._profile_dir.mkdir(parents=True, exist_ok=True)
            role = serving.engine.scheduler.role.name
            path = self._profile_dir / f"{role}-{time.time_ns()}.json.gz"
            serving.profile(seconds, path)
        finally:
            self._profiling.release()
        return _json({"path": str(path)})

    def _grace(self, seconds: float | None) -> float:
        return self.started().drain_timeout if seconds is None else seconds

    def _obey(self, call: Callable[[float], None]) -> Response:
        self.on_loop(call)
        return _json({"status": "ok"})

    def on_loop(self, call: Callable[[float], None]) -> None:
        """Make the call on the engine loop, and wait for it."""
        refusal: Future[str | None] = Future()

        def attempt(now: float) -> None:
            try:
                call(now)
                refusal.set_result(None)
            except Conflict as conflict:
                refusal.set_result(str(conflict))

        self.started().loop.post(attempt)
        try:
            if reason := refusal.result(SILENCE_SECONDS):
                raise HTTPException(409, reason)
        except TimeoutError:
            raise HTTPException(503, "the engine loop has stalled") from None

    def started(self) -> Serving:
        if not self.serving:
            raise HTTPException(503, "starting")
        return self.serving


def _json(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")
