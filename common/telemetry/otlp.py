"""Sends spans to an OTLP collector from a thread. If the collector is slow, spans are dropped."""

import logging
import socket
import threading
import time
from collections.abc import Mapping
from random import Random

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from common.telemetry.spans import Attributes, Parent

CLOSE_SECONDS = 1.0
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)

log = logging.getLogger(__name__)


class OtlpTracer:
    def __init__(self, url: str, service: str) -> None:
        self._ids = _Ids()
        resource = Resource.create({"service.name": service, "host.name": socket.gethostname()})
        self._provider = TracerProvider(
            resource=resource, id_generator=self._ids, shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("baton")
        self._propagator = TraceContextTextMapPropagator()
        # Its warnings quote a client's malformed tracestate, once for every request.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        log.info("traced requests' spans go to %s", url)

    def begin(self, name: str, headers: Mapping[str, str]) -> "_Root | None":
        span = self._tracer.start_span(name, self._propagator.extract(headers), SpanKind.SERVER)
        return _Root(span) if span.is_recording() else None

    def record(
        self,
        name: str,
        parent: Parent,
        seconds: float,
        attributes: Attributes,
        error: str | None = None,
        span_id: int | None = None,
    ) -> None:
        now = time.time_ns()
        above = SpanContext(int(parent.trace_id, 16), parent.span_id, True, _SAMPLED)
        context = set_span_in_context(NonRecordingSpan(above))
        self._ids.next_span_id = span_id
        span = self._tracer.start_span(name, context, start_time=now - int(seconds * 1e9))
        _end(span, attributes, error, now)

    def close(self) -> None:
        # The SDK would wait 30 s for a collector that does not answer.
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSE_SECONDS)


class _Root:
    def __init__(self, span: Span) -> None:
        self._span, context = span, span.get_span_context()
        self.parent = Parent(f"{context.trace_id:032x}", context.span_id)

    def end(self, attributes: Attributes, error: str | None) -> None:
        _end(self._span, attributes, error, time.time_ns())


class _Ids(IdGenerator):
    """Random, unless the next span's id has been chosen."""

    def __init__(self) -> None:
        self._random = Random()
        self.next_span_id: int | None = None

    def generate_span_id(self) -> int:
        chosen, self.next_span_id = self.next_span_id, None
        return chosen or self._random.randrange(1, 2**64)

    def generate_trace_id(self) -> int:
        return self._random.randrange(1, 2**128)


def _end(span: Span, attributes: Attributes, error: str | None, now: int) -> None:
    span.set_attributes(attributes)
    if error:
        span.set_status(StatusCode.ERROR, error)
    span.end(now)
