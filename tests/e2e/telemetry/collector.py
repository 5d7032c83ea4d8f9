"""An OTLP/HTTP collector on loopback, which keeps what it is sent."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.cluster import wait_until


@dataclass
class Span:
    process: dict
    name: str
    trace: str
    id: str
    parent: str
    start: int
    attributes: dict
    error: str


class Collector:
    def __init__(self):
        self.spans, self.bodies = [], []
        self.answering = threading.Event()
        self.answering.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.bodies.append(body)
                collector.answering.wait()
                if self.path == "/v1/traces":
                    collector.spans += list(_spans(body))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *line):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def trace(self, trace_id, *names):
        """Its spans in the order of their starts, once these have come."""

        def spans():
            return [span for span in self.spans if span.trace == trace_id]

        def whole():
            seen = [span.name for span in spans()]
            return all(seen.count(name) >= names.count(name) for name in names)

        wait_until(whole, lambda: f"{names} among {[span.name for span in spans()]}")
        return sorted(spans(), key=lambda span: span.start)


def _spans(body):
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        process = _values(group.resource.attributes)
        for span in (span for scope in group.scope_spans for span in scope.spans):
            ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
            facts = span.start_time_unix_nano, _values(span.attributes), span.status.message
            yield Span(process, span.name, *ids, *facts)


def _values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}
