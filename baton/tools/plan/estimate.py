"""Arithmetic on the step costs alone: where a search starts, and whether it is hopeless."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from baton.tools.plan.deployment import Deployment
from baton.tools.plan.traffic import Request, Traffic
from baton.tools.plan.trial import GOOD_PERCENT, Targets, judged_range

SAMPLE = 2000
WINDOW_LIFETIMES = 4
MIN_WINDOW_SECONDS = 20.0
MIN_WINDOW, MAX_WINDOW = 300, 20_000


@dataclass(frozen=True)
class Demand:
    """The GPU-seconds that a mean request takes, in batches as large as the targets allow."""

    prefill: float
    decode: float
    lifetime: float
    """The seconds for which it may be open."""

    def rate(self, gpus: int) -> float:
        return gpus / (self.prefill + self.decode)

    def prefill_workers(self, gpus: int) -> int:
        return max(1, min(gpus - 1, round(self.prefill * self.rate(gpus))))

    def window(self, gpus: int) -> int:
        """Enough requests that the warm-up outlasts the first ones."""
        seconds = max(MIN_WINDOW_SECONDS, WINDOW_LIFETIMES * self.lifetime)
        return max(MIN_WINDOW, min(MAX_WINDOW, int(round(self.rate(gpus) * seconds, -2))))


def demand(deployment: Deployment, traffic: Traffic, targets: Targets) -> Demand:
    sample, cost = traffic.window(SAMPLE), deployment.step
    output = fmean(request.output_tokens for request in sample)
    length = fmean(r.output_tokens * _mean_length(r) for r in sample) / output
    rows = max(1, min(deployment.max_running_requests, int(deployment.kv_tokens / length)))
    context = cost.attended(length - 1, 1)
    while (step := cost.seconds(rows, rows * context, 0, 0)) > targets.gap and rows > 1:
        rows = rows * 9 // 10
    prefill = fmean(_prefill_seconds(deployment, sample))
    return Demand(prefill, (output - 1) * step / rows, targets.first_token + output * targets.gap)


def check_reachable(
    deployment: Deployment, traffic: Traffic, window: int, targets: Targets
) -> None:
    """Refuses targets that too many requests would miss with a GPU to themselves."""
    judged, cost = judged_range(window), deployment.step
    requests = traffic.window(judged.stop)
    firsts = list(_prefill_seconds(deployment, requests))[judged.start :]
    gaps = [
        cost.seconds(1, cost.attended(_mean_length(request) - 1, 1), 0, 0)
        if request.output_tokens > 1
        else 0
        for request in requests[judged.start :]
    ]
    for flag, target, seconds in (
        ("--ttft-ms", targets.first_token, firsts),
        ("--gap-ms", targets.gap, gaps),
    ):
        least = sorted(seconds)[(len(seconds) - 1) * GOOD_PERCENT // 100]
        if least > target:
            raise ValueError(
                f"no fleet can meet {flag} {target * 1000:g}: even on idle GPUs, "
                f"{GOOD_PERCENT}% of these requests need a target of {least * 1000:,.1f} ms"
            )


def _mean_length(request: Request) -> float:
    return request.prompt_tokens + request.output_tokens / 2


def _prefill_seconds(deployment: Deployment, requests: Sequence[Request]) -> Iterator[float]:
    """Of each prompt in one step, with a cache that never forgets."""
    seen: set[int] = set()
    for request in requests:
        blocks, length = request.blocks, request.prompt_tokens
        known = next((at for at, block in enumerate(blocks) if block not in seen), len(blocks))
        start = min(known * request.block_tokens, length - 1)
        if deployment.prefix_cache:
            seen.update(blocks)
        tokens = length - start
        yield deployment.step.seconds(0, 0, tokens, deployment.step.attended(start, tokens))
