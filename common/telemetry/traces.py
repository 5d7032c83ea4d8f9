"""What a process needs of tracing. OpenTelemetry itself is imported only when it is asked for."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

Attributes = Mapping[str, str | int]

_PATH = "/v1/traces"


class Parent(NamedTuple):
    trace_id: str
    """In hexadecimal."""
    span_id: int


class Root(Protocol):
    """The open span of a whole request."""

    parent: Parent
    """For the spans below it."""

    def end(self, attributes: Attributes, error: str | None) -> None: ...


class Tracer(Protocol):
    """For one thread. Only `close` waits for the collector."""

    def begin(self, name: str, headers: Mapping[str, str]) -> Root | None:
        """Continue the trace in a request's headers, or start one. None if it is not sampled."""

    def record(
        self,
        name: str,
        parent: Parent,
        seconds: float,
        attributes: Attributes,
        error: str | None = None,
        span_id: int | None = None,
    ) -> None:
        """A span that ends now, and has lasted so long."""

    def close(self) -> None:
        """Send what is left, if the collector takes it soon."""


def traces_url(endpoint: str) -> str:
    """From --otlp-endpoint, which may or may not end in the path for traces."""
    try:
        url = urlsplit(endpoint)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    # The value is not repeated, since it may hold a password.
    if not valid or url.query or url.fragment or endpoint.split() != [endpoint]:
        raise ValueError("--otlp-endpoint takes an OTLP/HTTP collector's URL, as http://host:4318")
    if "@" in url.netloc:
        raise ValueError("--otlp-endpoint takes no credentials: set $OTEL_EXPORTER_OTLP_HEADERS")
    return endpoint.rstrip("/").removesuffix(_PATH) + _PATH


def check_tracing(endpoint: str | None) -> None:
    """Fail as `open_tracer` would, without starting a thread."""
    if endpoint is None:
        return
    traces_url(endpoint)
    try:
        import common.telemetry.otlp  # noqa: F401
    except ImportError as error:
        raise ValueError(
            "--otlp-endpoint needs the packages opentelemetry-sdk and "
            f"opentelemetry-exporter-otlp-proto-http: {error}"
        ) from None


def open_tracer(endpoint: str | None, service: str) -> Tracer | None:
    if endpoint is None:
        return None
    check_tracing(endpoint)
    from common.telemetry.otlp import OtlpTracer

    return OtlpTracer(traces_url(endpoint), service)
