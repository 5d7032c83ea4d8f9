"""The HTTP server of a worker or a KV store, on a thread of its own. The secret guards it."""

import asyncio
import hmac
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request

from common.wire.address import Address
from common.wire.browsers import by_foreign_name, from_page
from common.wire.http import Http11
from common.wire.local import create_server
from common.wire.secret import Secret

MAX_CONNECTIONS = 512


class _Connection(Http11):
    """Beyond `MAX_CONNECTIONS`, closes the connection that has been idle longest. Anybody may
    connect, and idle connections would otherwise use up the descriptors that hand-offs need."""

    def __init__(self, by_last_request: dict["_Connection", None], **uvicorn: Any) -> None:
        super().__init__(**uvicorn)
        self._all = by_last_request

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all[self] = None
        if len(self._all) > MAX_CONNECTIONS:
            idle = next(c for c in self._all if not c.cycle or c.cycle.response_complete)
            del self._all[idle]
            idle.transport.abort()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._all[self] = self._all.pop(self, None)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._all.pop(self, None)


class HttpServer:
    """`probes` answer anybody, each at the path of its name."""

    def __init__(self, secret: Secret | None, *probes: Callable[[], object]) -> None:
        self._secret, self._app = secret, FastAPI(openapi_url=None)
        for probe in probes:
            self._app.get(f"/{probe.__name__}")(probe)

    def add_routes(self, routes: APIRouter) -> None:
        """These need the cluster secret's token. Without a secret, they refuse only web pages."""
        self._app.include_router(routes, dependencies=[Depends(self._authorize)])

    def start(self, address: Address, folder: Path | None = None) -> None:
        try:
            listener = create_server(address, folder)
        except OSError as error:
            raise ValueError(f"cannot listen on {address}: {error.strerror}") from None
        protocol: Any = partial(_Connection, {})
        config = uvicorn.Config(
            self._app, http=protocol, ws="none", log_config=None, access_log=False
        )
        server = uvicorn.Server(config)
        threading.Thread(target=server.run, args=[[listener]], daemon=True).start()

    async def _authorize(self, request: Request) -> None:
        if self._secret:
            wanted = f"Bearer {self._secret.http_token}"
            given = request.headers.get("authorization", "")
            if not hmac.compare_digest(given.encode(), wanted.encode()):
                raise HTTPException(401, "this route needs the token of the cluster secret")
        elif from_page(request.scope) or by_foreign_name(request.scope):
            remedy = "call it by its IP address from a program, or give it a cluster secret"
            raise HTTPException(403, f"a web page could have sent this to the worker: {remedy}")
