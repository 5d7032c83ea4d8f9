"""What every route does with headers: request ids, and CORS where the operator allows it."""

import re
import secrets
from collections.abc import Awaitable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.errors import BadField

_HEADER = b"x-request-id"
_SCOPE_KEY = "baton.request_id"
_VALID_ID = re.compile(rb"[ -~]{1,256}")


def header(scope: Scope, name: bytes) -> bytes:
    """The first value under this lower-case name. Empty if there is none."""
    for field, value in scope["headers"]:
        if field == name:
            return value.strip()
    return b""


def request_id(scope: Scope) -> str:
    """Empty for a browser's preflight request, which is answered before it gets one."""
    return scope.get(_SCOPE_KEY, "")


def trace_headers(scope: Scope) -> dict[str, str]:
    wanted = b"traceparent", b"tracestate"
    return {k.decode(): v.decode("latin-1") for k, v in scope["headers"] if k in wanted}


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Answer with the client's X-Request-Id, or a new one. It is a label and need not be unique."""

    def serve(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        given = header(scope, _HEADER)
        label = given if _VALID_ID.fullmatch(given) else secrets.token_hex(16).encode()
        scope[_SCOPE_KEY] = label.decode()

        def send_labelled(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (_HEADER, label)]
            return send(message)

        if given and given != label:
            message = "X-Request-Id must be at most 256 printable ASCII characters"
            return BadField("X-Request-Id", message).response()(scope, receive, send_labelled)
        return app(scope, receive, send_labelled)

    return serve


def with_cors(app: ASGIApp, origins: list[str] | None) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Retry-After"],
    )
