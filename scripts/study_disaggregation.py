"""Simulate colocated and disaggregated fleets of three models, for the tables in docs/planner.md.

    python scripts/study_disaggregation.py MOONCAKE.jsonl AZURE.csv FOLDER --processes 2

Each case has a JSON file in the folder, which gets every result as soon as it is known. So the
command can be stopped and run again. It ends by printing the tables in Markdown.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import msgspec

from baton.tools.costs.shape import ExpertShape, MLAShape, Shape
from baton.tools.costs.step import Costs
from baton.tools.output import note
from baton.tools.plan.deployment import Deployment, FleetLayout
from baton.tools.plan.layouts import LayoutSeries, layout_series
from baton.tools.plan.scenario import Scenario, make_scenario
from baton.tools.plan.search import Goodput, GoodputSearch
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.shipped import shipped_costs
from baton.tools.plan.trial import Miss, PlanTargets, Trial, TrialFigures
from baton.tools.processes import follow_parent
from baton.tools.traces import read_trace

QWEN3_8B = Shape(36, 4096, 12288, 32, 8, 128, 151_936)
QWEN3_235B = msgspec.structs.replace(
    Shape(94, 4096, 12288, 64, 4, 128, 151_936, weight_bytes=1),
    experts=ExpertShape(94, 128, 8, 0, 1536),
)
DEEPSEEK_V3 = msgspec.structs.replace(
    Shape(61, 7168, 18432, 128, 128, 192, 129_280, weight_bytes=1),
    experts=ExpertShape(58, 256, 8, 1, 2048),
    latent=MLAShape(1536, 512, 64, 128),
)
CONTEXT = 131_072
STORE_GB = 2000
PRECISION = 0.02
"""All kinds face the same rates. One step below a rate is just over 0.98 times it."""
OF_ESTIMATE = 0.6
"""Where a search without a better guess starts."""
FAR, NEAR = 1.17, 1.08
"""How far a search first goes, without a guess and with one."""
CHALLENGERS = 3
"""The most layouts of a series that get a trial, while none of them leads."""
REQUESTS = {"Mooncake": (300, 600), "Azure": (2400, 1800)}
"""Those that warm a fleet up, and those that are then judged."""
HIT_REQUESTS, HIT_OUTPUT, HIT_LOAD = 3000, 8, 0.8
"""Hits need a longer run. So its answers are cut short, and its rate is a share of the goodput."""
COLOCATED, STORED, PURE, DEFAULT = "colocated", "colocated with the store", "pure split", "default"
OTHERS = (COLOCATED, STORED, PURE)
WITHOUT_TARGET = "default without --ttft-target-ms"

Results = dict[str, Any]
"""One case's, by the name of the job."""


@dataclass(frozen=True)
class Model:
    name: str
    shape: Shape
    tp_size: int
    ttft_ms: dict[str, float]
    loose_ms: float
    """For an answer's mean ITL."""
    strict_ms: float
    """For the 99th percentile of its ITLs."""

    @property
    def costs(self) -> Costs:
        return shipped_costs(self.shape, "H200")


WORKERS = 4
MODELS = (
    Model("Qwen3-8B", QWEN3_8B, 1, {"Mooncake": 5000, "Azure": 1000}, 50, 20),
    Model("Qwen3-235B-A22B", QWEN3_235B, 4, {"Mooncake": 10_000, "Azure": 2000}, 100, 50),
    Model("DeepSeek-V3", DEEPSEEK_V3, 8, {"Mooncake": 10_000, "Azure": 2000}, 100, 50),
)


@dataclass(frozen=True)
class Case:
    model: Model
    trace: str
    path: Path
    strict: bool
    scale: int
    longer: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.model.name}, {self.trace}, {self.target}"

    @property
    def target(self) -> str:
        return "strict" if self.strict else "loose"

    @property
    def file(self) -> Path:
        return self.folder / f"{self.model.name}-{self.trace}-{self.target}.json".lower()

    def results(self) -> Results:
        """Those so far. One study must not mix two sets of step costs, or two sizes."""
        given = self.scale, self.longer, self.model, self.model.costs
        inputs = json.loads(msgspec.json.encode(given))
        known = json.loads(self.file.read_text()) if self.file.exists() else {"inputs": inputs}
        if known["inputs"] != inputs:
            raise SystemExit(f"{self.file} has other costs, targets or sizes: use a new folder")
        return known

    def scenario(self, kind: str, max_tokens: int | None = None) -> Scenario:
        model, has_store = self.model, self.trace == "Mooncake" and kind != COLOCATED
        settings = PlanSettings(
            model.name,
            self.scale * WORKERS * model.tp_size,
            tp_size=model.tp_size,
            ttft_ms=model.ttft_ms[self.trace],
            gap_ms=model.strict_ms if self.strict else model.loose_ms,
            gap_percentile=99 if self.strict else None,
            policy="cache-aware" if kind == PURE else PlanSettings.policy,
            local_prefill_tokens=0 if kind == PURE else PlanSettings.local_prefill_tokens,
            kv_store_gb=self.scale * STORE_GB if has_store else None,
            max_running_requests=1024,
            max_tokens=max_tokens,
            page_size=256 if self.trace == "Mooncake" else 64,  # Its prefixes end every 512 tokens.
        )
        deployment = Deployment(settings, model.shape, model.costs, CONTEXT)
        return make_scenario(deployment, read_trace(self.path, None, None))

    def trial(self, scenario: Scenario, layout: FleetLayout, rate: float) -> TrialFigures | Miss:
        warm_up, window = (self.scale * self.longer * count for count in REQUESTS[self.trace])
        parts, began = (scenario.traffic, scenario.targets), time.process_time()
        verdict = Trial(scenario.deployment, layout, *parts, window, rate, warm_up).run()
        outcome = "met" if isinstance(verdict, TrialFigures) else verdict
        note(f"{self}: {layout}, {rate:.4g}/s: {outcome} ({time.process_time() - began:.1f} s)")
        return verdict


def best_of(case: Case, kind: str, known: Results) -> Results:
    """The likeliest layout is searched in full. Each other gets one trial to beat the best."""
    scenario = case.scenario(kind)
    everything = layout_series(scenario, scenario.deployment.settings.gpus or 0)
    rivals = [each for each in everything if each.colocated == (kind in (COLOCATED, STORED))]
    if case.trace == "Azure" and not case.strict:
        rivals.sort(key=lambda series: -series.rate)
    else:  # A prompt on one data-parallel group stalls the others, so these seldom win.
        rivals.sort(key=lambda series: prompts_in_groups(series.layouts[0]))
    first, start = rivals[0].layouts[rivals[0].start], OF_ESTIMATE * rivals[0].rate
    before, stride = best_other(known), FAR
    if before and before["rate"]:
        start = max(start, before["rate"])
        if kind != PURE:
            start, stride = before["rate"], NEAR
            if any(layout_of(before) in series.layouts for series in rivals):
                first = layout_of(before)

    search = GoodputSearch(partial(case.trial, scenario), start, PRECISION)
    search.first_stride = stride
    search.each([first])
    search.first_stride = NEAR
    for series in sorted(rivals, key=lambda series: first not in series.layouts):
        steer(search, series)
        if leader(search).layout in series.layouts:
            walk(search, series.layouts)
    if kind == DEFAULT:  # Its workers cut prompts too, so it gets the colocated ones' choices.
        best, steps = leader(search).layout, [each.itl_target_ms for each in everything[0].layouts]
        walk(search, [replace(best, itl_target_ms=ms) for ms in steps])
    return as_result(leader(search))


def second_try(case: Case, kind: str, known: Results) -> Results:
    """A close rival at the default's goodput, as the default was first tried at the rival's.

    A fleet can miss one rate by chance and meet a higher, which favours whichever starts higher.
    """
    found, rate = known[kind], known[DEFAULT]["rate"]
    if not found["missed_at"] < rate < found["rate"] * FAR:
        return found
    trial, layout = cache(partial(case.trial, case.scenario(kind))), layout_of(found)
    if not isinstance(trial(layout, rate), TrialFigures):
        return found
    search = GoodputSearch(trial, rate, PRECISION)
    search.each([layout])
    return as_result(leader(search))


def as_result(found: Goodput) -> Results:
    return asdict(found) | {"name": str(found.layout)}


def layout_of(found: Results) -> FleetLayout:
    return msgspec.convert(found["layout"], FleetLayout)


def goodput(known: Results, kind: str) -> Results | None:
    return known.get(f"{kind}, again") or known.get(kind)


def best_other(known: Results) -> Results | None:
    others = filter(None, (goodput(known, kind) for kind in OTHERS))
    return max(others, key=lambda found: found["rate"], default=None)


def prompts_in_groups(layout: FleetLayout) -> bool:
    return (layout.decode_ranks if layout.colocated else layout.prefill_ranks).dp_attention


def leader(search: GoodputSearch) -> Goodput:
    return max(search.found.values(), key=lambda found: found.rate)


def steer(search: GoodputSearch, series: LayoutSeries) -> None:
    """Challenge with its likeliest layout, and then with the neighbours that a miss points to.

    Later layouts have longer steps or more prefill workers, which help the TTFT and hurt the ITL.
    """
    index = series.start
    for _ in range(CHALLENGERS):
        if not 0 <= index < len(series.layouts) or search.challenge(series.layouts[index]):
            return
        index += -1 if search.found[series.layouts[index]].limit == "gap" else 1


def walk(search: GoodputSearch, layouts: list[FleetLayout]) -> None:
    for direction in 1, -1:
        index = layouts.index(leader(search).layout) + direction
        while 0 <= index < len(layouts) and search.challenge(layouts[index]):
            index += direction


def hits(case: Case, kind: str, known: Results) -> dict[str, float]:
    """The shares of the prompts' tokens that were found, and that an unlimited cache has."""
    scenario = case.scenario(kind, HIT_OUTPUT)
    layout = layout_of(known[kind])
    rate, requests = known[kind]["rate"], case.scale * HIT_REQUESTS
    parts = scenario.deployment, layout, scenario.traffic, PlanTargets(ttft=3600, itl=60)
    while True:
        rate *= HIT_LOAD
        if isinstance(figures := Trial(*parts, requests, rate, 0).run(), TrialFigures):
            return {"found": figures.cached_share, "unlimited": figures.cacheable_share}


class WithoutTarget(PlanSettings):
    """For a router without --ttft-target-ms, which passes each first token on at once."""

    ttft_target_ms = 0


def without_target(case: Case, known: Results) -> dict[str, str]:
    """How the default's layout then fares, at its goodput and below."""
    scenario, best = case.scenario(DEFAULT), known[DEFAULT]
    settings = WithoutTarget(**vars(scenario.deployment.settings))
    scenario = replace(scenario, deployment=replace(scenario.deployment, settings=settings))
    layout, outcomes = layout_of(best), {}
    for rate in (best["rate"] * share for share in (1, 0.75, 0.5, 0.25)):
        verdict = case.trial(scenario, layout, rate)
        outcomes[f"{rate:.3g}/s"] = f"missed ({verdict})" if isinstance(verdict, str) else "met"
        if not isinstance(verdict, str):
            break
    return outcomes


def jobs(case: Case, known: Results) -> Iterator[tuple[str, Callable[[], Results]]]:
    """Each needs the results of those before it."""
    others = OTHERS if case.trace == "Mooncake" else (COLOCATED, PURE)  # Azure has no prefixes.
    for kind in (*others, DEFAULT):
        yield kind, partial(best_of, case, kind, known)
    for kind in others:
        yield f"{kind}, again", partial(second_try, case, kind, known)
    if case.trace == "Mooncake" and not case.strict:
        for kind in COLOCATED, DEFAULT:
            if known[kind]["rate"]:
                yield f"hits of {kind}", partial(hits, case, kind, known)
    if str(case) == "Qwen3-235B-A22B, Azure, strict" and known[DEFAULT]["rate"]:
        yield WITHOUT_TARGET, partial(without_target, case, known)


def run_case(case: Case) -> None:
    known, unfinished = case.results(), case.file.with_suffix(".new")
    for name, run in jobs(case, known):
        if name not in known:
            note(f"{case}: {name}")
            began = time.process_time()
            known[name] = run()
            known["cpu_seconds"] = known.get("cpu_seconds", 0) + time.process_time() - began
            unfinished.write_text(json.dumps(known, indent=1) + "\n")
            unfinished.replace(case.file)


def goodput_row(case: Case, known: Results) -> list[str]:
    def cell(kind: str) -> str:
        if not (found := goodput(known, kind)):
            return ""
        layout = layout_of(found)
        notes = [] if layout.colocated else [f"{layout.prefill}:{layout.decode}"]
        if layout.decode_ranks.dp_attention:
            notes.append("all dp" if layout.prefill_ranks.dp_attention else "dp")
        rate = f"{found['rate']:#.3g}".rstrip(".") if found["rate"] else "0"
        return f"{rate} ({' '.join(notes)})" if notes and found["rate"] else rate

    def over(other: Results | None) -> str:
        if not (other and other["rate"] and DEFAULT in known):
            return ""
        return f"{known[DEFAULT]['rate'] / other['rate']:.2f}"

    ratios = over(goodput(known, COLOCATED)), over(best_other(known))
    return [
        case.model.name,
        f"{case.trace}, {case.target}",
        *map(cell, (*OTHERS, DEFAULT)),
        *ratios,
    ]


def hits_row(case: Case, known: Results) -> list[str]:
    found = (known.get(f"hits of {kind}") for kind in (COLOCATED, DEFAULT))
    return [case.model.name] + [
        f"{each['found']:.1%}, {each['found'] / each['unlimited']:.0%}" if each else ""
        for each in found
    ]


def print_markdown(columns: list[str], rows: Iterable[list[str]]) -> None:
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |")


def show(cases: list[Case]) -> None:
    results = [(case, case.results()) for case in cases]
    print_markdown(
        [
            *("Model", "Trace, target", "Colocated", "With the store", "Pure split", "Default"),
            *("Over colocated", "Over the best other"),
        ],
        (goodput_row(case, known) for case, known in results),
    )
    counted = [(case, known) for case, known in results if f"hits of {DEFAULT}" in known]
    print_markdown(
        [
            "Simulated share found, and its share of that",
            *("Colocated, without the store", "Default, with the store"),
        ],
        (hits_row(case, known) for case, known in counted),
    )
    print()
    for case, known in counted:
        print(f"{case}: an unlimited cache finds {known[f'hits of {DEFAULT}']['unlimited']:.1%}")
    for case, known in results:
        if WITHOUT_TARGET in known:
            print(f"{case}, {WITHOUT_TARGET}: {known[WITHOUT_TARGET]}")
        if DEFAULT in known and (other := best_other(known)) and other["rate"]:
            default = known[DEFAULT]
            least, most = default["rate"] / other["missed_at"], default["missed_at"] / other["rate"]
            print(f"{case}: the default is between {least:.3f} and {most:.3f} times the best other")
    minutes = sum(known.get("cpu_seconds", 0) for _, known in results) / 60
    print(f"These results took {minutes:.1f} minutes of CPU time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "mooncake", "azure", "folder":
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", default="", help="Run only the cases whose names have this text.")
    parser.add_argument("--processes", type=int, default=1, help="Cases to run at once.")
    parser.add_argument("--scale", type=int, default=1, help="Multiplies fleets and windows.")
    parser.add_argument("--longer", type=int, default=1, help="Multiplies the windows alone.")
    flags = parser.parse_args()
    cases = [
        Case(model, trace, path, strict, flags.scale, flags.longer, flags.folder)
        for model in MODELS
        for trace, path in (("Mooncake", flags.mooncake), ("Azure", flags.azure))
        for strict in (False, True)
    ]
    if not (chosen := [case for case in cases if flags.only in str(case)]):
        parser.error(f"--only matches none of: {'; '.join(map(str, cases))}")
    if min(flags.processes, flags.scale, flags.longer) < 1:
        parser.error("--processes, --scale and --longer must be at least 1")
    for case in cases:
        case.results()  # It refuses a stale file now, and not an hour in.
    flags.folder.mkdir(parents=True, exist_ok=True)
    # The large models take longest, so they go first.
    with get_context("spawn").Pool(flags.processes, follow_parent) as pool:
        pool.map(run_case, chosen[::-1], chunksize=1)
    show(cases)


if __name__ == "__main__":
    main()
