"""One router process: puts the parts together, serves, and drains."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import uvicorn
import uvloop
from starlette.types import ASGIApp

from common.telemetry.traces import open_tracer
from common.wire.address import Address
from common.wire.info import Role
from common.wire.secret import Secret
from router.api.aborts import Aborts, Mailboxes
from router.api.adapters import AdapterRoutes
from router.api.admin import Admin
from router.api.generation import GenerationHandler
from router.api.http.access_log import with_access_log
from router.api.http.connection import Connection
from router.api.http.headers import with_cors
from router.api.openai.catalog import Catalog
from router.api.tooling import Tooling
from router.app import build_app, probe_paths
from router.cluster.discovery import Discovery, WorkerEdits
from router.cluster.driver import TICK_SECONDS, Driver
from router.cluster.outbox import Outbox
from router.core.dispatcher import DispatchSettings
from router.core.fleet import Fleet
from router.metrics import Metrics
from router.settings import RouterSettings
from router.store.base import Store
from router.text.model import TextOptions
from router.weight_update.leader import keep_up_to_date
from router.weight_update.routes import WeightRoutes
from router.weight_update.state import read_adapters, read_updates, save_adapters, save_update

BACKLOG = 4096
STOP_NOW = signal.SIGUSR1
"""How the parent of several processes passes on a second Ctrl-C."""
CTRL_C_AGAIN = "finishing open requests: press Ctrl-C again to stop at once"
FLUSH_SECONDS = 2
"""How long the last bytes may take to reach slow clients before the process exits."""

log = logging.getLogger(__name__)


class Server(Protocol):
    should_exit: bool

    async def serve(self, sockets: list[socket.socket]) -> None: ...


@dataclass(frozen=True)
class RouterProcess:
    settings: RouterSettings
    names: list[tuple[Role, Address]]
    secret: Secret | None
    text_options: TextOptions
    store: Store
    shared_folder: Path | None = None
    mailboxes: Mailboxes | None = None
    parent: int | None = None
    """The process that this one must not outlive."""
    socket_dir: Path | None = None
    """In an offline engine, where the workers' sockets are."""
    outbox: Outbox = field(default_factory=Outbox, init=False)

    def run(self, listener: socket.socket) -> None:
        uvloop.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        settings = self.settings
        metrics = Metrics(self.shared_folder)
        tracer = open_tracer(settings.otlp_endpoint, "baton-router")
        prefill_wait = settings.prefill_wait if settings.prefill else 0
        dispatch = DispatchSettings(
            settings.worker_wait,
            prefill_wait,
            settings.max_worker_deaths,
            settings.policy,
            settings.local_prefill_tokens,
            settings.cache_index_pages,
            settings.ttft_target_ms / 1000,
        )
        driver = Driver(dispatch, self.secret, metrics, tracer, self.outbox, self.socket_dir)
        fleet, edits = driver.fleet, WorkerEdits(self.shared_folder)
        if settings.state_dir:
            for name, update in read_updates(settings.state_dir):
                fleet.versions.note_update(name, update)
            fleet.versions.on_update = partial(save_update, settings.state_dir)
            for name, changes in read_adapters(settings.state_dir):
                fleet.adapters.note(name, changes)
            fleet.adapters.on_change = partial(save_adapters, settings.state_dir)
        discovery = Discovery(
            self.names, self.secret, driver, self.text_options, edits, self.socket_dir
        )
        aborts = Aborts(driver, self.mailboxes, settings.max_requests)
        handler = GenerationHandler(
            settings, driver, discovery, metrics, tracer, self.store, aborts
        )
        catalog = Catalog(fleet)
        admin = Admin(handler.keys, fleet, discovery)
        adapters = AdapterRoutes(handler.keys, fleet, discovery)
        weights = WeightRoutes(settings.max_body_bytes, handler, fleet, discovery)
        tooling = Tooling(handler, driver, discovery)
        app = build_app(handler, catalog, admin, metrics, weights, tooling, adapters)
        server = self.make_server(app, handler, fleet, discovery)
        with contextlib.closing(driver):
            async with asyncio.TaskGroup() as tasks:
                loops = [driver.run(), discovery.run(), keep_up_to_date(fleet, discovery.http)]
                loops.append(adapters.keep_up_to_date())
                if settings.auto_balance:
                    loops.append(admin.keep_balanced(settings.balance_seconds))
                background = list(map(tasks.create_task, loops))
                serving = tasks.create_task(server.serve([listener]))
                await self._until_drained(handler, catalog)
                handler.stop()
                server.should_exit = True
                await serving
                for task in background:
                    task.cancel()
        # Flush the spans while the loop still handles signals, or one could end the process first.
        if tracer:
            tracer.close()

    def make_server(
        self, app: ASGIApp, handler: GenerationHandler, fleet: Fleet, discovery: Discovery
    ) -> Server:
        """An offline engine has another."""
        return _Server(self._configure(app))

    async def _until_drained(self, handler: GenerationHandler, catalog: Catalog) -> None:
        """Serve until SIGTERM or Ctrl-C, and then until open requests end or Ctrl-C comes again."""
        deadline = float("inf")

        def drain(seconds: float) -> None:
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + seconds)
            if not handler.draining:
                log.info("shutting down, with %d requests open", handler.admission.requests)
            handler.draining = True

        def on_first_ctrl_c() -> None:
            loop.add_signal_handler(signal.SIGINT, drain, 0)
            drain(self.settings.drain_timeout)
            log.info(CTRL_C_AGAIN)

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, drain, self.settings.drain_timeout)
        if self.parent is None:
            loop.add_signal_handler(signal.SIGINT, on_first_ctrl_c)
        else:
            loop.add_signal_handler(STOP_NOW, drain, 0)
        was_ready = False
        while not handler.draining or (handler.admission.requests and time.monotonic() < deadline):
            await asyncio.sleep(TICK_SECONDS)
            catalog.refresh()
            if self.parent not in (None, os.getppid()):
                drain(0)
            if not was_ready and not handler.not_ready():
                was_ready = True
                # Otherwise each full collection would walk all of transformers, between two tokens.
                gc.freeze()
                log.info("ready")

    def _configure(self, app: Any) -> uvicorn.Config:
        settings = self.settings
        connection: Any = partial(
            Connection,
            request_timeout=settings.client_timeout,
            max_unread_bytes=settings.max_unread_bytes,
            outbox=self.outbox,
        )
        return uvicorn.Config(
            with_access_log(
                with_cors(app, settings.cors_origin), settings.access_log, probe_paths()
            ),
            http=connection,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=max(1, round(settings.client_timeout)),
            timeout_graceful_shutdown=FLUSH_SECONDS,
            ssl_certfile=settings.tls_cert_file,
            ssl_keyfile=settings.tls_key_file,
        )


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to `_until_drained`. Uvicorn would close the port at once."""
        yield
