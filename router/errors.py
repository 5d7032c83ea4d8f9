"""The errors that end a request, wherever they are raised, and their JSON in OpenAI's shape."""

import re
from collections.abc import Mapping

import msgspec
from starlette.responses import Response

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


class BadField(ApiError):
    """`field` is the path of the request's field that is at fault."""

    def __init__(self, field: str, message: str, code: str | None = None) -> None:
        super().__init__(400, message, field, code)


class Unavailable(ApiError):
    """The same request may succeed later."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, code="unavailable")


class ShuttingDown(Unavailable):
    def __init__(self) -> None:
        super().__init__("the router is shutting down: send the request again")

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
