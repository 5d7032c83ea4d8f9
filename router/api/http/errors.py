"""JSON responses, and errors in OpenAI's shape."""

import re
from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from router.core.actions import AbortReason

RETRY_AFTER_SECONDS = 1


class Problem(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(msgspec.Struct):
    error: Problem


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of_abort(cls, reason: AbortReason, detail: str) -> "ApiError":
        # Clients retry a 5xx by themselves, and a poison request would then crash more workers.
        status = {"rejected": 400, "poison": 422}.get(reason, 503)
        return cls(status, detail, code=reason)

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """The same error with the field at fault under the name that `names` gives it."""
        param = self.param or ""
        within = [name for name in names if f"{param}.".startswith((f"{name}.", f"{name}["))]
        if not within:
            return self
        field = max(within, key=len)
        message = re.sub(rf"^{re.escape(field)}(?!\w)", lambda _: names[field], str(self))
        return ApiError(self.status, message, names[field] + param[len(field) :], self.code)

    @property
    def problem(self) -> Problem:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return Problem(str(self), kind, self.param, self.code)

    def response(self) -> Response:
        headers = {}
        if self.status in (429, 503):
            headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
        elif self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return json_response(Error(self.problem), self.status, headers)


class ShuttingDown(ApiError):
    def __init__(self) -> None:
        message = "the router is shutting down: send the request again"
        super().__init__(503, message, code="unavailable")

    def response(self) -> Response:
        response = super().response()
        # Over a kept connection, the retry would come to this router again.
        response.headers["Connection"] = "close"
        return response


class ClientLeft(Exception):
    """There is nobody to answer."""


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")
