"""The figures of a run, and their medians over several."""

import statistics
from collections import Counter
from dataclasses import dataclass, field

from baton.tools.bench.client import TimedAnswer
from baton.tools.workloads import LatencyTargets, Workload

GOOD_SHARE = 0.9

Figures = dict[str, float | None]
"""None where there was nothing to measure, such as the ITL of answers of one token."""


@dataclass
class Result:
    workload: Workload
    runs: list[Figures] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    """How many requests failed, by reason."""
    unexpected_hits: int = 0
    """How many prompts were meant to be new, but were partly cached."""

    def medians(self) -> Figures:
        names = self.runs[0] if self.runs else {}
        columns = {name: [v for run in self.runs if (v := run[name]) is not None] for name in names}
        return {name: statistics.median(c) if c else None for name, c in columns.items()}


def is_good(answer: TimedAnswer, targets: LatencyTargets) -> bool:
    first_token_ms = targets.first_token_ms + targets.ms_per_prompt_token * answer.prompt_tokens
    limits = (
        (answer.arrivals[0], first_token_ms),
        (answer.mean_itl(), targets.mean_gap_ms),
        (answer.longest_pause(), targets.longest_pause_ms),
    )
    return all(most_ms is None or seconds * 1000 <= most_ms for seconds, most_ms in limits)


def summarize(
    answers: list[TimedAnswer], sent: int, seconds: float, targets: LatencyTargets
) -> Figures:
    """Only whole answers count as work done, while the time and `sent` include failed ones."""
    good = sum(is_good(answer, targets) for answer in answers)
    longer = [answer for answer in answers if len(answer.arrivals) > 1]
    return {
        "seconds": seconds,
        "requests_per_s": len(answers) / seconds,
        "prompt_tokens_per_s": sum(answer.prompt_tokens for answer in answers) / seconds,
        "output_tokens_per_s": sum(len(answer.arrivals) for answer in answers) / seconds,
        **percentiles("first_token", [answer.arrivals[0] for answer in answers]),
        **percentiles("second_token", [answer.arrivals[1] for answer in longer]),
        **percentiles("gap", [itl for answer in longer for itl in answer.itls()]),
        "longest_pause_ms": max((a.longest_pause() * 1000 for a in longer), default=None),
        **percentiles("request", [answer.seconds for answer in answers]),
        "goodput_per_s": good / seconds,
        "good_fraction": good / sent,
        "cached_share": cached_share(answers),
    }


def cached_share(answers: list[TimedAnswer]) -> float | None:
    """The cached share of the prompt tokens. Some servers leave the count out when it is 0."""
    if all(answer.cached_tokens is None for answer in answers):
        return None
    cached = sum(answer.cached_tokens or 0 for answer in answers)
    return cached / max(sum(answer.prompt_tokens for answer in answers), 1)


def highest_good_rates(results: list[Result]) -> dict[str, float | None]:
    """By open-loop workload, the highest offered rate at which `GOOD_SHARE` met the targets."""
    good: dict[str, list[float]] = {}
    for result in results:
        if rate := result.workload.rate:
            rates = good.setdefault(result.workload.name, [])
            if (result.medians().get("good_fraction") or 0) >= GOOD_SHARE:
                rates.append(rate)
    return {name: max(rates, default=None) for name, rates in good.items()}


def percentiles(name: str, seconds: list[float]) -> Figures:
    p50 = p90 = p99 = seconds[0] * 1000 if seconds else None
    if len(seconds) > 1:
        cuts = statistics.quantiles(seconds, n=100, method="inclusive")
        p50, p90, p99 = cuts[49] * 1000, cuts[89] * 1000, cuts[98] * 1000
    return {f"{name}_p50_ms": p50, f"{name}_p90_ms": p90, f"{name}_p99_ms": p99}
