"""One simulated run of one layout at one rate, until it has met the targets or missed them."""

import gc
from dataclasses import dataclass
from math import ceil, inf
from statistics import fmean
from typing import Literal

import numpy as np

from baton.tools.plan.deployment import Deployment, FleetLayout
from baton.tools.plan.fleet import PlannedFleet, PlannedRequest, PlannedStream
from baton.tools.plan.traffic import Traffic, cached_prefixes

GOOD_PERCENT = 90
WARM_UP_SHARE = 0.25
"""The unjudged requests that fill the queues and caches first, as a share of the window."""
BACKLOG_SHARE = 0.05
"""The queued requests may grow by this share of the judged ones while those arrive. An overloaded
fleet meets any targets until its queues have grown, which a short window would not show."""
COMPARED_SHARE = 0.25
"""The queues are averaged over this share of the window's first arrivals, and over as many after
it. At any one moment, a few long prompts would decide."""

Miss = Literal["first token", "gap", "backlog"]
"""Why a run failed, as the JSON report spells it: for its TTFT, its ITL or its growing queues."""


@dataclass(frozen=True)
class PlanTargets:
    ttft: float
    itl: float
    """For an answer's mean ITL. Both targets are in seconds."""
    itl_percentile: float | None = None
    """If set, this percentile of an answer's ITLs must be within `itl` too."""

    def smooth(self, stream: PlannedStream) -> bool:
        if not self.itl_percentile or stream.tokens < 2:
            return True
        itls = sorted(stream.itls)
        return itls[ceil(len(itls) * self.itl_percentile / 100) - 1] <= self.itl


@dataclass(frozen=True)
class TrialFigures:
    """The figures of a run that met the targets. The names are JSON keys."""

    first_token_p90_ms: float
    mean_gap_p90_ms: float
    request_s: float
    """The mean time from sending a request to its last token."""
    cached_share: float
    """The share of prompt tokens that no worker computed. Recomputed ones count against it."""
    retractions_per_request: float
    kv_bytes_per_request: float
    """The KV bytes that moved between workers."""
    gap_p99_ms: float = 0.0
    """Over the tokens of all answers."""
    cacheable_share: float = 0.0
    """What `cached_share` would be with one unlimited cache."""


def judged_range(window: int, warm_up: int | None = None) -> range:
    warm_up = int(window * WARM_UP_SHARE) if warm_up is None else warm_up
    return range(warm_up, warm_up + window)


def deciding_requests(window: int, warm_up: int | None = None) -> int:
    """How many arrive before a run can pass."""
    return judged_range(window, warm_up).stop + ceil(window * COMPARED_SHARE)


class Trial:
    """Offers traffic at `rate` until the verdict on a window of its requests is certain.

    Requests go on arriving after the window, so that its last ones do not have the fleet to
    themselves.
    """

    def __init__(
        self,
        deployment: Deployment,
        layout: FleetLayout,
        traffic: Traffic,
        targets: PlanTargets,
        window: int,
        rate: float,
        warm_up: int | None = None,
    ) -> None:
        self._cluster = PlannedFleet(deployment, layout, self._ended)
        self._timeline, self._targets = self._cluster.timeline, targets
        self._arrivals = enumerate(traffic.at_rate(rate, window))
        self._began = self._timeline.now
        self._window = judged_range(window, warm_up)
        self._needed = -(-len(self._window) * GOOD_PERCENT // 100)
        self._judged: list[PlannedStream] = []
        self._undecided: set[PlannedStream] = set()
        self._good = self._late = self._slow = self._growth = 0
        self._deciding = deciding_requests(window, warm_up)
        self._streams: list[PlannedStream] = []
        self._verdict: TrialFigures | Miss | None = None

    def run(self) -> TrialFigures | Miss:
        self._post_arrival()
        # A step makes many short-lived lists, and each collection would walk every open prompt.
        gc.collect(0)
        gc.disable()
        try:
            self._timeline.run()
        finally:
            gc.enable()
        assert self._verdict
        return self._verdict

    def _post_arrival(self) -> None:
        index, (at, request) = next(self._arrivals)
        self._timeline.at(self._began + at, self._arrive, index, request)

    def _arrive(self, index: int, request: PlannedRequest) -> None:
        window, compared = self._window, self._deciding - self._window.stop
        if 0 <= index - window.start < compared:
            self._growth -= self._queued()
        if 0 <= index - window.stop < compared:
            self._growth += self._queued()
        if index + 1 == self._deciding and self._growth > compared * BACKLOG_SHARE * len(window):
            return self._conclude("backlog")
        stream = self._cluster.submit(request)
        self._streams.append(stream)
        if index in window:
            self._judged.append(stream)
            self._undecided.add(stream)
            self._timeline.after(self._targets.ttft, self._first_token_due, stream)
        self._post_arrival()
        self._review()

    def _queued(self) -> int:
        """Requests without a second token: the first may come before a decode worker has room."""
        return sum(stream.tokens < 2 for stream in self._cluster.open.values())

    def _first_token_due(self, stream: PlannedStream) -> None:
        if stream not in self._undecided:
            return
        if stream.tokens:
            self._timeline.at(max(self._timeline.now, self._due(stream)), self._ended, stream)
        else:
            self._undecided.remove(stream)
            self._late += 1
            self._review()

    def _due(self, stream: PlannedStream) -> float:
        """When its last token must have come, for its mean ITL to meet the target."""
        return stream.first_at + (stream.request.output_tokens - 1) * self._targets.itl

    def _ended(self, stream: PlannedStream) -> None:
        """Judge a stream that has ended, or that can no longer end in time."""
        if stream not in self._undecided:
            return
        self._undecided.remove(stream)
        if stream.ended and stream.last_at <= self._due(stream) and self._targets.smooth(stream):
            self._good += 1
        else:
            self._slow += 1
        self._review()

    def _review(self) -> None:
        if self._late + self._slow > len(self._window) - self._needed:
            self._conclude("first token" if self._late >= self._slow else "gap")
        elif self._good >= self._needed and len(self._streams) >= self._deciding:
            self._conclude(self._figures())

    def _conclude(self, verdict: TrialFigures | Miss) -> None:
        self._verdict = verdict
        self._timeline.stop()

    def _figures(self) -> TrialFigures:
        """An answer that is still open counts with its ITLs so far."""
        judged, totals = self._judged, self._cluster.totals()
        firsts = [s.first_at - s.sent_at if s.tokens else inf for s in judged]
        itls = [(s.last_at - s.first_at) / max(1, s.tokens - 1) for s in judged]
        started = [stream.request for stream in self._streams if stream.tokens]
        prompt_tokens, sent = sum(r.prompt_tokens for r in started), len(self._streams)
        gaps = np.concatenate([np.diff(stream.times) for stream in judged])
        return TrialFigures(
            first_token_p90_ms=sorted(firsts)[self._needed - 1] * 1000,
            mean_gap_p90_ms=sorted(itls)[self._needed - 1] * 1000,
            request_s=fmean(stream.last_at - stream.sent_at for stream in judged),
            cached_share=max(0.0, 1 - totals["prefill_tokens"] / prompt_tokens),
            retractions_per_request=totals["retractions"] / sent,
            kv_bytes_per_request=totals["kv_bytes_received"] / sent,
            gap_p99_ms=float(np.percentile(gaps, 99)) * 1000 if len(gaps) else 0.0,
            cacheable_share=sum(cached_prefixes(started)) / prompt_tokens,
        )
