"""Finds each layout's goodput, and the best layout, in few trials.

The search starts from an estimate, which is arithmetic on the step costs alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, log
from statistics import fmean

from baton.tools.plan.fleet import Deployment, FleetLayout, PlannedRequest
from baton.tools.plan.traffic import Traffic
from baton.tools.plan.trial import GOOD_PERCENT, Miss, PlanTargets, TrialFigures, judged_range

SAMPLE = 2000
"""The requests that the estimate is based on."""
WINDOW_LIFETIMES = 4
MIN_WINDOW_SECONDS = 20.0
MIN_WINDOW, MAX_WINDOW = 300, 20_000
FIRST_STRIDE = 1.06
HOPELESS = 16
"""No rate is tried that is this many times below the estimate."""
FAR_BEHIND = 2
"""No rate is tried that is this many times below another layout's goodput."""

RunTrial = Callable[[FleetLayout, float], TrialFigures | Miss]


@dataclass(frozen=True)
class Demand:
    """The GPU-seconds that a mean request takes, in batches as large as the targets allow."""

    prefill: float
    decode: float
    lifetime: float
    """The longest that it may be open within the targets, in seconds."""

    def rate(self, gpus: int) -> float:
        return gpus / (self.prefill + self.decode)

    def prefill_workers(self, gpus: int) -> int:
        return max(1, min(gpus - 1, round(self.prefill * self.rate(gpus))))

    def window(self, gpus: int) -> int:
        """How many requests to judge, so that the warm-up lasts as long as a request."""
        seconds = max(MIN_WINDOW_SECONDS, WINDOW_LIFETIMES * self.lifetime)
        return max(MIN_WINDOW, min(MAX_WINDOW, int(round(self.rate(gpus) * seconds, -2))))


def demand(deployment: Deployment, traffic: Traffic, targets: PlanTargets) -> Demand:
    sample, cost = traffic.window(SAMPLE), deployment.step
    output = fmean(request.output_tokens for request in sample)
    length = fmean(r.output_tokens * _mean_length(r) for r in sample) / output
    most = deployment.settings.max_running_requests
    rows = max(1, min(most, int(deployment.kv_tokens / length)))
    context = cost.attended(length - 1, 1)
    while (step := cost.seconds(rows, rows * context, 0, 0)) > targets.itl and rows > 1:
        rows = rows * 9 // 10
    prefill = fmean(_prefill_seconds(deployment, sample))
    return Demand(prefill, (output - 1) * step / rows, targets.ttft + output * targets.itl)


def check_reachable(
    deployment: Deployment, traffic: Traffic, window: int, targets: PlanTargets
) -> None:
    """Refuses targets that too many requests would miss with a GPU to themselves."""
    judged, cost = judged_range(window), deployment.step
    requests = traffic.window(judged.stop)
    firsts = list(_prefill_seconds(deployment, requests))[judged.start :]
    itls = [
        cost.seconds(1, cost.attended(_mean_length(request) - 1, 1), 0, 0)
        if request.output_tokens > 1
        else 0
        for request in requests[judged.start :]
    ]
    for flag, target, seconds in (
        ("--ttft-ms", targets.ttft, firsts),
        ("--gap-ms", targets.itl, itls),
    ):
        least = sorted(seconds)[(len(seconds) - 1) * GOOD_PERCENT // 100]
        if least > target:
            raise ValueError(
                f"no fleet can meet {flag} {target * 1000:g}: even on idle GPUs, "
                f"{GOOD_PERCENT}% of these requests need a target of {least * 1000:,.1f} ms"
            )


def _mean_length(request: PlannedRequest) -> float:
    return request.prompt_tokens + request.output_tokens / 2


def _prefill_seconds(deployment: Deployment, requests: Sequence[PlannedRequest]) -> Iterator[float]:
    """Each prompt's time if computed in one step, with a prefix cache that never evicts."""
    seen: set[int] = set()
    for request in requests:
        blocks, length = request.blocks, request.prompt_tokens
        known = next((at for at, block in enumerate(blocks) if block not in seen), len(blocks))
        start = min(known * request.block_tokens, length - 1)
        if deployment.settings.prefix_cache:
            seen.update(blocks)
        tokens = length - start
        yield deployment.step.seconds(0, 0, tokens, deployment.step.attended(start, tokens))


@dataclass(frozen=True)
class Goodput:
    layout: FleetLayout
    rate: float
    """The highest rate that met the targets, or 0 if none did."""
    figures: TrialFigures | None
    missed_at: float
    """The lowest rate that was tried and missed them."""
    limit: Miss
    """Why that rate missed them."""


class GoodputSearch:
    """Rates are whole powers of 1 + `precision`, so that all layouts face the same ones."""

    def __init__(self, run_trial: RunTrial, estimate: float, precision: float) -> None:
        self._run_trial, self._estimate, self._base = run_trial, estimate, 1 + precision
        self.found: dict[FleetLayout, Goodput] = {}

    def each(self, layouts: Sequence[FleetLayout]) -> None:
        for layout in layouts:
            self._goodput(layout, exact=True)

    def climb(self, layouts: Sequence[FleetLayout], start: int) -> None:
        """Walk along `layouts`, whose goodput has one peak, until both neighbours are no better."""

        def height(index: int) -> float:
            return self._goodput(layouts[index], exact=False).rate

        if not height(start):  # It gives no direction, so start at the first layout that works.
            start = next((index for index in range(len(layouts)) if height(index)), start)
        stride, direction = max(1, len(layouts) // 12), 1
        while stride:
            around = (start + direction * stride, start - direction * stride)
            inside = (index for index in around if 0 <= index < len(layouts))
            better = next((index for index in inside if height(index) > height(start)), None)
            if better is None:
                stride //= 2
            else:
                start, direction = better, 1 if better > start else -1

    def _goodput(self, layout: FleetLayout, exact: bool) -> Goodput:
        """Unless `exact`, a layout that cannot beat the best so far is only bracketed."""
        if layout not in self.found:
            best = max((found.rate for found in self.found.values()), default=0)
            rough = bool(best) and not exact
            start = self._level(best) + 1 if best else self._level(self._estimate)
            lowest = self._level(best / FAR_BEHIND if rough else self._estimate / HOPELESS)
            self.found[layout] = self._bisect(layout, start, lowest, start if rough else -inf)
        return self.found[layout]

    def _level(self, rate: float) -> int:
        return round(log(rate, self._base))

    def _bisect(self, layout: FleetLayout, level: int, lowest: int, exact_from: float) -> Goodput:
        """Take ever longer strides until the verdict changes, and then halve the interval."""
        met: tuple[int, TrialFigures] | None = None
        missed: tuple[int, Miss] | None = None
        stride = max(1, self._level(FIRST_STRIDE))
        while True:
            verdict = self._run_trial(layout, self._base**level)
            if isinstance(verdict, TrialFigures):
                met = level, verdict
            else:
                missed = level, verdict
            if missed is None:
                level += stride
            elif met is None and level > lowest:
                level = max(lowest, level - stride)
            elif met is None:
                return Goodput(layout, 0, None, self._base**level, missed[1])
            elif missed[0] - met[0] > 1 and met[0] >= exact_from:
                level = (met[0] + missed[0]) // 2
            else:
                rate, missed_at = self._base ** met[0], self._base ** missed[0]
                return Goodput(layout, rate, met[1], missed_at, missed[1])
            stride *= 2
