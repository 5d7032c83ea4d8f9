"""What a generating request leaves behind: its metrics, its line in the log and its span."""

import logging
import time

from starlette.types import Scope

from common.telemetry.logs import about
from common.telemetry.traces import Tracer
from common.wire.messages import Origin
from router.api.answers import Answer
from router.api.http.headers import request_id, trace_headers
from router.metrics import Metrics

log = logging.getLogger(__name__)


class Record:
    def __init__(self, scope: Scope, metrics: Metrics, tracer: Tracer | None) -> None:
        self._metrics, self._tracer, self._path = metrics, tracer, scope["path"]
        self._root = tracer.begin(f"POST {self._path}", trace_headers(scope)) if tracer else None
        self._arrived = time.monotonic()
        self.parent = self._root.parent if self._root else None
        self.origin = Origin(request_id(scope), self.parent.trace_id if self.parent else "")
        self._tokens: dict[str, int] = {}

    def prepared(self, answer: Answer) -> None:
        for choice in answer.choices:
            choice.sequence.origin = self.origin
        seconds = time.monotonic() - self._arrived
        self._metrics.prepare.observe(seconds)
        if self._tracer and self.parent:
            self._tracer.record("prepare", self.parent, seconds, {})

    def answered(self, answer: Answer) -> None:
        metrics, now = self._metrics, time.monotonic()
        metrics.duration.observe(now - self._arrived)
        tokens = max(choice.tokens for choice in answer.choices)
        if tokens:
            metrics.first_token.observe(answer.first_token_at - self._arrived)
        if tokens > 1:
            metrics.token_gap.observe((now - answer.first_token_at) / (tokens - 1))
        self._tokens = {
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": answer.cached_tokens,
            "output_tokens": answer.tokens,
        }

    def end(self, status: int) -> None:
        """An error's message is left out, since it may quote the request."""
        self._metrics.requests.labels(status).inc()
        origin, failed = self.origin, status >= 500
        if log.isEnabledFor(level := logging.INFO if failed else logging.DEBUG):
            seconds = round(time.monotonic() - self._arrived, 4)
            facts = {"status": status, "seconds": seconds, **self._tokens}
            extra = about(origin.request_id, origin.trace_id, **facts)
            log.log(level, "a request to %s ended", self._path, extra=extra)
        if self._root:
            attributes: dict[str, str | int] = {
                "http.request.method": "POST",
                "http.route": self._path,
                "http.response.status_code": status,
                "baton.request_id": origin.request_id,
                **{f"baton.{name}": count for name, count in self._tokens.items()},
            }
            self._root.end(attributes, f"status {status}" if failed else None)
