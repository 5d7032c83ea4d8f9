"""`baton plan`: simulates the layouts that answer the question, and reports on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from math import ceil, gcd
from multiprocessing import get_context
from typing import TypeVar

from baton.tools.output import note
from baton.tools.plan.deployment import FleetLayout
from baton.tools.plan.estimate import window_for
from baton.tools.plan.layouts import LayoutSeries, layout_series
from baton.tools.plan.predict import predict
from baton.tools.plan.report import (
    FleetPlan,
    Verdicts,
    report_goodput,
    report_prediction,
    report_size,
)
from baton.tools.plan.scenario import Scenario, read_scenario
from baton.tools.plan.search import Goodput, GoodputSearch, fewest
from baton.tools.plan.settings import MAX_GPUS, PlanSettings
from baton.tools.plan.trial import Miss, Trial, TrialFigures
from baton.tools.processes import follow_parent
from baton.tools.workloads import LatencyTargets

MOST_GPUS_OVER_ESTIMATE = 8

Job = TypeVar("Job")
Found = TypeVar("Found")


@dataclass(frozen=True)
class Searcher:
    scenario: Scenario
    window: int

    def trial(self, layout: FleetLayout, rate: float) -> TrialFigures | Miss:
        each = self.scenario
        verdict = Trial(
            each.deployment, layout, each.traffic, each.targets, self.window, rate
        ).run()
        outcome = "met" if isinstance(verdict, TrialFigures) else f"missed ({verdict})"
        note(f"{layout}, {rate:.4g} requests/s: {outcome}")
        return verdict

    def goodputs(self, rivals: list[LayoutSeries]) -> list[Goodput]:
        precision = self.scenario.deployment.settings.precision_percent / 100
        search = GoodputSearch(self.trial, rivals[0].rate, precision)
        for series in rivals:
            if series.given:
                search.each(series.layouts)
            else:
                search.climb(series.layouts, series.start)
        return list(search.found.values())

    def smallest(self, rate: float, colocated: bool) -> Verdicts:
        """Every layout that was tried in search of the smallest fleet of this kind."""
        estimate, tried = self.scenario.estimate, Verdicts()

        def likely(gpus: int) -> list[FleetLayout]:
            every = layout_series(self.scenario, gpus)
            return [each for one in every if one.colocated == colocated for each in one.likely]

        def suffices(layout: FleetLayout) -> bool:
            if layout not in tried:
                tried[layout] = self.trial(layout, rate)
            return isinstance(tried[layout], TrialFigures)

        widths = [each.ranks.ranks for each in estimate.prefill + estimate.decode]
        unit, guess = gcd(*widths), rate * estimate.gpu_seconds()
        most = min(MAX_GPUS, ceil(MOST_GPUS_OVER_ESTIMATE * max(guess, min(widths))))
        sizes = range(unit, max(most, 2 * max(widths)) + 1, unit)
        start = min(len(sizes), ceil(guess / unit)) - 1
        fewest(sizes, start, lambda gpus: any(map(suffices, likely(gpus))))
        return tried


def run_plan(settings: PlanSettings) -> None:
    settings.check()
    scenario = read_scenario(settings)
    if not settings.gpus:
        assert settings.rate
        _find_size(scenario, settings.rate)
    elif settings.predicts:
        _predict(scenario, settings.gpus)
    else:
        report_goodput(scenario, find_plan(scenario, settings.gpus))


def find_plan(scenario: Scenario, gpus: int) -> FleetPlan:
    settings, series = scenario.deployment.settings, layout_series(scenario, gpus)
    searcher = _searcher(scenario, max(each.rate for each in series))
    kinds = [list(kind) for _, kind in groupby(series, lambda each: each.colocated)]
    results = _map(searcher.goodputs, kinds, settings.parallel)
    found = [goodput for result in results for goodput in result]
    found.sort(key=lambda goodput: goodput.layout.order)
    return FleetPlan(found, searcher.window, settings.precision_percent / 100)


def _find_size(scenario: Scenario, rate: float) -> None:
    if (guess := rate * scenario.estimate.gpu_seconds()) > MAX_GPUS:
        raise ValueError(
            f"--rate {rate:g} needs about {guess:,.0f} GPUs, and at most {MAX_GPUS:,} can be "
            "simulated: plan a part of the load"
        )
    searcher, parallel = _searcher(scenario, rate), scenario.deployment.settings.parallel
    colocated, split = _map(partial(searcher.smallest, rate), [True, False], parallel)
    report_size(scenario, rate, searcher.window, colocated | split)


def _searcher(scenario: Scenario, rate: float) -> Searcher:
    given = scenario.deployment.settings.requests
    return Searcher(scenario, given or window_for(rate, scenario.traffic, scenario.targets))


def _map(run: Callable[[Job], Found], jobs: Sequence[Job], parallel: bool) -> list[Found]:
    if not parallel or len(jobs) == 1:
        return list(map(run, jobs))
    with get_context("spawn").Pool(len(jobs), follow_parent) as pool:
        return pool.map(run, jobs)


def _predict(scenario: Scenario, gpus: int) -> None:
    settings, count = scenario.deployment.settings, scenario.workload.requests
    requests = scenario.traffic.window(count)
    if settings.trace and settings.rate:
        timed = scenario.traffic.at_rate(settings.rate, count)
        requests = [
            replace(each, at=at) for _, (at, each) in zip(range(count), timed, strict=False)
        ]
    usual = LatencyTargets(settings.judged_ttft_ms, mean_gap_ms=settings.gap_ms)
    targets, predicted = scenario.workload.targets or usual, {}
    for series in layout_series(scenario, gpus):
        for layout in series.layouts:
            figures = predict(scenario.deployment, layout, requests, settings.concurrency, targets)
            note(f"{layout}: {figures['requests_per_s']:.4g} requests/s")
            predicted[layout] = figures
    report_prediction(scenario, targets, predicted)
