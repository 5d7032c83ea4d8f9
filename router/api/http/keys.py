"""Who may use which routes."""

from dataclasses import dataclass, field
from hmac import compare_digest

from starlette.types import Scope

from common.wire.browsers import by_foreign_name, from_page
from router.api.http.headers import header
from router.errors import ApiError

LOOPBACK = "127.0.0.1", "::1", "localhost"


@dataclass(frozen=True)
class Keys:
    api: str | None = field(repr=False)
    admin: str | None = field(repr=False)
    host: str

    def check_client(self, scope: Scope) -> None:
        """Anthropic's clients send the key as `x-api-key`, and may send a bearer token too."""
        if self.api is not None and not compare_digest(
            header(scope, b"x-api-key"), self.api.encode()
        ):
            _check(scope, self.api, "API key")

    def check_admin(self, scope: Scope) -> None:
        if self.admin is not None:
            _check(scope, self.admin, "admin key")
        elif self.api is not None:
            raise ApiError(403, "this route is closed: start the router with --admin-key")
        elif by_foreign_name(scope):
            remedy = "call it by its IP address or as localhost, or start it with --admin-key"
            raise ApiError(403, f"a web page could have sent this request to the router: {remedy}")

    def check_command(self, scope: Scope) -> None:
        """For an admin route with an effect, which a web page must not be able to trigger."""
        self.check_admin(scope)
        if self.admin is None and from_page(scope):
            raise ApiError(403, "for a web page to do this, start the router with --admin-key")

    def check_change(self, scope: Scope) -> None:
        """Without a key, only programs on this machine may change the fleet."""
        self.check_command(scope)
        if self.admin is None and self.host not in LOOPBACK:
            raise ApiError(403, "to change the fleet, start the router with --admin-key")


def _check(scope: Scope, key: str, name: str) -> None:
    scheme, _, token = header(scope, b"authorization").partition(b" ")
    if scheme.lower() != b"bearer" or not compare_digest(token.strip(), key.encode()):
        message = f"the {name} is missing or wrong: send `Authorization: Bearer <key>`"
        raise ApiError(401, message, code="invalid_api_key")
