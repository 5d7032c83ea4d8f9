"""`baton plan`: chooses the layouts to simulate, and runs them."""

import gc
from dataclasses import dataclass
from multiprocessing import get_context

from baton.tools.output import note
from baton.tools.plan.fleet import FleetLayout
from baton.tools.plan.report import FleetPlan, report_goodput, report_throughput
from baton.tools.plan.scenario import Scenario, read_scenario
from baton.tools.plan.search import Demand, Goodput, GoodputSearch, check_reachable, demand
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.trial import Miss, Trial, TrialFigures, closed_loop
from baton.tools.processes import follow_parent

CHUNKS = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384)
CLOSED_LOOP_ROUNDS = 3


@dataclass(frozen=True)
class _LayoutSeries:
    """Layouts in order, and the index at which to start climbing, or None to try them all."""

    layouts: list[FleetLayout]
    start: int | None


@dataclass(frozen=True)
class _SearchJob:
    scenario: Scenario
    window: int
    estimate: float
    precision: float

    def search(self, series: _LayoutSeries) -> list[Goodput]:
        search = GoodputSearch(self._run_trial, self.estimate, self.precision)
        if series.start is None:
            search.each(series.layouts)
        else:
            search.climb(series.layouts, series.start)
        return list(search.found.values())

    def _run_trial(self, layout: FleetLayout, rate: float) -> TrialFigures | Miss:
        each = self.scenario
        # A step makes many short-lived lists, and each collection would walk every open prompt.
        gc.disable()
        try:
            verdict = Trial(
                each.deployment, layout, each.traffic, each.targets, self.window, rate
            ).run()
        finally:
            gc.enable()
            gc.collect(0)
        outcome = "met" if isinstance(verdict, TrialFigures) else f"missed ({verdict})"
        note(f"{layout}, {rate:.4g} requests/s: {outcome}")
        return verdict


def run_plan(settings: PlanSettings) -> None:
    settings.check()
    scenario = read_scenario(settings)
    if settings.concurrency:
        _predict_throughput(settings, scenario, settings.concurrency)
    else:
        report_goodput(settings, scenario, find_plan(settings, scenario))


def find_plan(settings: PlanSettings, scenario: Scenario) -> FleetPlan:
    needs = demand(scenario.deployment, scenario.traffic, scenario.targets)
    window = settings.requests or needs.window(settings.gpus)
    check_reachable(scenario.deployment, scenario.traffic, window, scenario.targets)
    job = _SearchJob(scenario, window, needs.rate(settings.gpus), settings.precision_percent / 100)
    searches = _layout_series(settings, scenario, needs)
    if settings.parallel and len(searches) > 1:
        with get_context("spawn").Pool(len(searches), follow_parent) as pool:
            results = pool.map(job.search, searches)
    else:
        results = [job.search(series) for series in searches]
    found = [goodput for result in results for goodput in result]
    found.sort(key=lambda goodput: (goodput.layout.prefill, goodput.layout.chunk_tokens))
    return FleetPlan(found, window, job.precision)


def _layout_series(
    settings: PlanSettings, scenario: Scenario, needs: Demand
) -> list[_LayoutSeries]:
    gpus, counts, searches = settings.gpus, settings.prefill_counts, []
    if counts is None or 0 in counts:
        layouts = [FleetLayout(0, gpus, chunk) for chunk in settings.chunk_sizes or CHUNKS]
        # Start at the largest chunk within the ITL target. If single ITLs are judged, leave a
        # quarter of the target for the decoding that shares a step with the chunk.
        step, targets = scenario.deployment.step, scenario.targets
        itl = targets.itl * (0.75 if targets.itl_percentile else 1)
        start = max(0, sum(step.seconds(0, 0, chunk, 0) <= itl for chunk in CHUNKS) - 1)
        searches.append(_LayoutSeries(layouts, None if settings.chunk_sizes else start))
    if splits := _splits(settings):
        searches.append(_LayoutSeries(splits, None if counts else needs.prefill_workers(gpus) - 1))
    return searches


def _splits(settings: PlanSettings) -> list[FleetLayout]:
    counts = settings.prefill_counts or range(settings.gpus)
    return [FleetLayout(n, settings.gpus - n, settings.chunk_tokens) for n in counts if n]


def _predict_throughput(settings: PlanSettings, scenario: Scenario, concurrency: int) -> None:
    layouts = _splits(settings)
    if 0 in (settings.prefill_counts or [0]):
        chunks = settings.chunk_sizes or [PlanSettings.chunk_tokens]
        layouts[:0] = [FleetLayout(0, settings.gpus, chunk) for chunk in chunks]
    usual = scenario.workload.requests if scenario.workload else CLOSED_LOOP_ROUNDS * concurrency
    requests, rates = settings.requests or max(usual, concurrency), {}
    for layout in layouts:
        rates[layout] = closed_loop(
            scenario.deployment, layout, scenario.traffic, requests, concurrency
        )
        note(f"{layout}: {rates[layout]['requests_per_s']:.4g} requests/s")
    report_throughput(settings, scenario, requests, rates)
