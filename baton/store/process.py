"""Runs the KV store's process, with the HTTP routes by which workers and probes find it."""

import logging
import os
import signal
import sys
from typing import NoReturn

import msgspec
from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST

from baton.store.settings import StoreSettings
from baton.up.process import allow_many_sockets
from common.runner.memory_limit import available_bytes
from common.telemetry.logs import configure_logging
from common.wire.address import Address
from common.wire.secret import Secret
from common.worker.http_server import HttpServer
from kvtransfer.gate import Access
from kvtransfer.nics import choose_transport
from kvtransfer.store.server import StoreServer

log = logging.getLogger(__name__)


class StoreHttp(HttpServer):
    def __init__(self, secret: Secret | None) -> None:
        super().__init__(secret, self.health, self.ready, self.metrics)
        self.server: StoreServer | None = None
        guarded = APIRouter()
        guarded.get("/info")(self.info)
        self.add_routes(guarded)

    def health(self) -> Response:
        return self.ready() if self.server else Response()

    def ready(self) -> Response:
        self.metrics()
        return Response()

    def metrics(self) -> Response:
        if (text := self._server().master_metrics()) is None:
            raise HTTPException(503, "Mooncake's master does not answer")
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def info(self) -> Response:
        self.metrics()  # A worker that joined a frozen master would wait for long.
        return Response(msgspec.json.encode(self._server().info), media_type="application/json")

    def _server(self) -> StoreServer:
        if not self.server:
            raise HTTPException(503, "starting")
        return self.server


def run_store(settings: StoreSettings) -> NoReturn:
    configure_logging("kv-store", settings.log_level, settings.log_format)
    if not settings.gb <= (available := available_bytes() / 1e9):
        raise ValueError(
            f"a KV store of {settings.gb:g} GB exceeds the available memory ({available:.3g} GB)"
        )
    secret, risk = Secret.load(settings.secret_file), "read and write the KV cache"
    access = Access.checked(settings.host, settings.advertise_host, secret, settings.insecure, risk)
    allow_many_sockets()
    http, address = StoreHttp(access.secret), Address(settings.host, settings.port)
    http.start(address)
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda number, frame: os._exit(0))  # It is only a cache.
    rdma = choose_transport(settings.transport, False, settings.ib_device) == "rdma"
    size = int(settings.gb * 1e9)
    http.server = StoreServer("rdma" if rdma else "tcp", access, settings.ib_device, size)
    log.info("ready on %s with %g GB", address, settings.gb)
    status = http.server.master.wait()
    print(f"error: Mooncake's master ended with status {status}", file=sys.stderr, flush=True)
    os._exit(1)  # Mooncake's teardown would wait for the master.
