"""Times each request's stages on a worker, for its metrics, its log and its trace."""

import logging
import time
from bisect import bisect_left
from itertools import accumulate

from common.scheduler.requests import Observer
from common.scheduler.sequence import Sequence, Status
from common.telemetry.buckets import ITL_SECONDS, STAGE_SECONDS
from common.telemetry.logs import about
from common.telemetry.spans import Parent, Tracer
from common.wire.messages import Cause

STAGES = [status for status in Status if status not in (Status.NEW, Status.FORK, Status.ENDED)]
_ROUTINE = Cause.REJECTED, Cause.UNCACHED, Cause.BUSY, Cause.PREEMPTED

log = logging.getLogger(__name__)


class Tally:
    """A histogram that counts all of a step's rows at once, which prometheus_client's cannot."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts = bounds, [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += times
        self.sum += seconds * times

    def buckets(self) -> list[tuple[str, float]]:
        labels = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(labels, accumulate(self._counts.copy()), strict=True))


class StageTimer(Observer):
    def __init__(self, tracer: Tracer | None) -> None:
        self.stages: dict[Status, Tally] = {stage: Tally(STAGE_SECONDS) for stage in STAGES}
        self.itl = Tally(ITL_SECONDS)
        self._tracer = tracer
        self._present: dict[Sequence, tuple[Status, float]] = {}
        """The stage that is being timed, and when it began."""
        self._decoding = 0
        self._token_at = 0.0

    def moved(self, sequence: Sequence) -> None:
        self._leave(sequence)
        if sequence.ended:
            return
        self._present[sequence] = sequence.status, (now := time.monotonic())
        if sequence.status is Status.DECODE:
            if not self._decoding:  # The time for which the worker was idle is not part of an ITL.
                self._token_at = now
            self._decoding += 1

    def gave_up(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        # The reason for a rejection may quote the client's grammar.
        why = cause.value if cause is Cause.REJECTED else f"{cause.value}: {detail}"
        self._leave(sequence, why)
        level = logging.DEBUG if cause in _ROUTINE else logging.INFO
        log.log(level, "gave up the request (%s)", why, extra=_about(sequence))

    def stepped(self, tokens: int) -> None:
        if tokens and self._decoding:
            now = time.monotonic()
            self.itl.add(now - self._token_at, tokens)
            self._token_at = now

    def _leave(self, sequence: Sequence, error: str | None = None) -> None:
        if not (present := self._present.pop(sequence, None)):
            return
        stage, seconds = present[0], time.monotonic() - present[1]
        self._decoding -= stage is Status.DECODE
        self.stages[stage].add(seconds)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s took %.4f s", stage, seconds, extra=_about(sequence))
        if self._tracer and (trace_id := sequence.origin.trace_id):
            attributes: dict[str, str | int] = {"baton.tokens": len(sequence.tokens)}
            if stage in (Status.PREFILL, Status.LOCAL_PREFILL):
                attributes["baton.cached_tokens"] = sequence.cached
            # The router uses the attempt's number as the id of that attempt's span.
            parent = Parent(trace_id, sequence.attempt)
            self._tracer.record(stage.value, parent, seconds, attributes, error)


def _about(sequence: Sequence) -> dict[str, object]:
    origin = sequence.origin
    return about(origin.request_id, origin.trace_id, attempt=f"{sequence.attempt:016x}")
