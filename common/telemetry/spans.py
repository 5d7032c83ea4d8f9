"""What the code that records spans needs of a tracer, without importing OpenTelemetry."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

Attributes = Mapping[str, str | int]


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
