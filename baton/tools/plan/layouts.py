"""The layouts of a number of GPUs that are worth simulating."""

from dataclasses import dataclass, replace

from baton.tools.plan.deployment import FleetLayout
from baton.tools.plan.estimate import Demand, splits
from baton.tools.plan.scenario import Scenario
from common.settings import GPU_DEFAULTS

CHUNKS = (64, 128, 256, 512, 1024, 2048, 4096, 8192)
STEPS_FOR_PERCENTILE = (0.6, 0.7, 0.8, 0.9, 1.0), 0.9
"""The workers' --itl-target-ms to try, as multiples of --gap-ms, and the likeliest of them."""
STEPS_FOR_MEAN = (0.5, 0.75, 1.0, 1.4, 2.0, 4.0), 1.0
"""Steps with prompts may be longer than a mean target, since others are shorter."""


@dataclass(frozen=True)
class LayoutSeries:
    """Layouts in an order in which their goodput has one peak."""

    layouts: list[FleetLayout]
    start: int
    """The index of the likeliest."""
    rate: float
    """An estimate of its goodput."""
    given: bool = False
    """Whether the flags list them, so that all are wanted."""

    @property
    def colocated(self) -> bool:
        return self.layouts[0].colocated

    @property
    def likely(self) -> list[FleetLayout]:
        """The likeliest and then its neighbours, or all that the flags list."""
        if self.given:
            return self.layouts
        around = self.start, self.start - 1, self.start + 1
        return [self.layouts[index] for index in around if 0 <= index < len(self.layouts)]


def layout_series(scenario: Scenario, gpus: int) -> list[LayoutSeries]:
    """Colocated ones first."""
    counts, series = scenario.deployment.settings.prefill_counts, []
    if counts is None or 0 in counts:
        for worker in scenario.estimate.colocated(gpus):
            series += _colocated(scenario, gpus, worker)
    if counts != [0]:
        most = max(counts or [1])
        if pairs := scenario.estimate.split(gpus, most):
            series += [_split(scenario, gpus, *pair) for pair in pairs]
        elif counts:
            raise ValueError(
                f"{most} prefill workers leave no room for a decode worker among {gpus} GPUs: "
                "lower --prefill or --tp-size"
            )
    return series


def _steps(scenario: Scenario) -> tuple[list[float], int]:
    """The values of --itl-target-ms to try, and the index of the likeliest."""
    settings = scenario.deployment.settings
    if settings.itl_target_ms is not None:
        return [settings.itl_target_ms], 0
    if settings.predicts:
        return [GPU_DEFAULTS.itl_target_ms], 0
    multiples, likeliest = STEPS_FOR_PERCENTILE if settings.gap_percentile else STEPS_FOR_MEAN
    return [round(each * settings.gap_ms, 3) for each in multiples], multiples.index(likeliest)


def _colocated(scenario: Scenario, gpus: int, worker: Demand) -> list[LayoutSeries]:
    """With chunks that workers cut to fit a step time, and with chunks of a fixed size."""
    settings, rate = scenario.deployment.settings, scenario.estimate.colocated_rate(worker, gpus)
    count = gpus // worker.ranks.ranks
    usual = FleetLayout(0, count, settings.chunk_tokens, decode_ranks=worker.ranks)
    if chunks := settings.chunk_sizes:
        step = settings.itl_target_ms or 0.0
        layouts = [replace(usual, chunk_tokens=chunk, itl_target_ms=step) for chunk in chunks]
        return [LayoutSeries(layouts, 0, rate, given=True)]
    steps, start = _steps(scenario)
    cut = LayoutSeries([replace(usual, itl_target_ms=step) for step in steps], start, rate)
    if len(steps) == 1:
        return [cut]
    # If single ITLs are judged, leave a quarter of the target for the streams that share the step.
    most = scenario.targets.itl * (0.75 if settings.gap_percentile else 1)
    chunks = [*(n for n in CHUNKS if n < settings.chunk_tokens), settings.chunk_tokens]
    start = max(0, sum(worker.worker.seconds([(0, 0, n, 0)]) <= most for n in chunks) - 1)
    return [cut, LayoutSeries([replace(usual, chunk_tokens=n) for n in chunks], start, rate)]


def _split(scenario: Scenario, gpus: int, prefill: Demand, decode: Demand) -> LayoutSeries:
    settings, (steps, start) = scenario.deployment.settings, _steps(scenario)
    counts = [
        (n, (gpus - n * prefill.ranks.ranks) // decode.ranks.ranks)
        for n in settings.prefill_counts or ()
        if n
    ] or splits(gpus, prefill, decode)
    rates = [scenario.estimate.split_rate(prefill, decode, *each) for each in counts]
    layouts = [
        FleetLayout(*each, settings.chunk_tokens, steps[start], prefill.ranks, decode.ranks)
        for each in counts
    ]
    likeliest, rate = rates.index(max(rates)), max(rates)
    if settings.policy == "adaptive" and not decode.ranks.dp_attention:
        # Decode workers compute prompts too, so about half as many prefill workers are best.
        likeliest = (likeliest if settings.gap_percentile else max(0, likeliest - 1)) // 2
        rate = max(rate, scenario.estimate.colocated_rate(decode, gpus))
    return LayoutSeries(layouts, likeliest, rate, bool(settings.prefill_counts))
