"""What a plan recommends, as a table, a plot and JSON."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml

from baton.tools.bench.figures import Figures
from baton.tools.costs.ranks import describe
from baton.tools.output import print_table, write_json
from baton.tools.plan.deployment import FleetLayout
from baton.tools.plan.launch import helm_values, up_command
from baton.tools.plan.scenario import Scenario
from baton.tools.plan.search import Goodput
from baton.tools.plan.settings import SIZES
from baton.tools.plan.trial import (
    GOOD_PERCENT,
    WARM_UP_SHARE,
    Miss,
    TrialFigures,
    deciding_requests,
)
from baton.tools.workloads import LatencyTargets

Verdicts = dict[FleetLayout, TrialFigures | Miss]

FIGURES = ("TTFT p90, ms", "mean ITL p90, ms", "ITL p99, ms", "cached, %", "retracted, %")
HELM_NOTE = (
    "# Values for the Helm chart. Add your own `image` and `rdma`,\n"
    "# and `workers.resources` for a pod's ranks and its host cache.\n"
)
PREDICTED = {
    "requests_per_s": "requests/s",
    "prompt_tokens_per_s": "prompt tokens/s",
    "output_tokens_per_s": "output tokens/s",
    "first_token_p50_ms": "TTFT p50, ms",
    "first_token_p90_ms": "TTFT p90, ms",
    "gap_p50_ms": "ITL p50, ms",
    "gap_p99_ms": "ITL p99, ms",
    "longest_pause_ms": "longest pause, ms",
    "good_fraction": "share within targets",
}
MISS_NAMES: dict[Miss, str] = {"first token": "TTFT", "gap": "ITL", "backlog": "backlog"}
REMEDIES: dict[Miss, str] = {
    "first token": "--ttft-ms or --gpus",
    "gap": "--gap-ms or --gpus",
    "backlog": "--requests or --gpus",
}


@dataclass(frozen=True)
class FleetPlan:
    found: list[Goodput]
    window: int
    precision: float

    def best(self, colocated: bool) -> Goodput | None:
        """A tie goes to the first, whose shorter steps pause streams the least."""
        kind = [each for each in self.found if each.rate and each.layout.colocated == colocated]
        return max(kind, key=lambda each: each.rate, default=None)

    @property
    def recommended(self) -> Goodput | None:
        """A tie goes to colocated workers, which need no link."""
        together, split = self.best(colocated=True), self.best(colocated=False)
        return split if split and (not together or split.rate > together.rate) else together

    def advice(self) -> str:
        best = self.recommended
        if not best:
            return _why_none("at any rate that was tried", (each.limit for each in self.found))
        layout, other = best.layout, self.best(not best.layout.colocated)
        text = f"Recommended: {layout}, for {best.rate:,.4g} requests/s."
        if other and other.rate == best.rate:
            text += f" {other.layout} is within {self.precision * 100:g}% of it, but needs a link."
        elif other:
            kind = "Colocated" if layout.colocated else "Splitting"
            text += f" {kind} is better: {best.rate / other.rate:.2f} times {other.layout}."
        return text


def _why_none(where: str, misses: Iterable[Miss]) -> str:
    ((miss, _),) = Counter(misses).most_common(1)
    return (
        f"No layout met the targets {where}. "
        f"Most missed for their {MISS_NAMES[miss]}: raise {REMEDIES[miss]}."
    )


def report_goodput(scenario: Scenario, plan: FleetPlan) -> None:
    settings, best = scenario.deployment.settings, plan.recommended
    layouts = [each.layout for each in plan.found]
    caveats = _caveats(scenario, layouts, deciding_requests(plan.window))
    caveats += _window_caveats(
        scenario, plan.window, best.rate if best else 0, best.figures if best else None
    )
    print_table(
        f"{_heading(scenario, layouts, plan.window)}\n{_targets(scenario)}",
        ("", "goodput, requests/s", "missed at", "because of", *FIGURES),
        (
            [each.layout, each.rate or None, each.missed_at, MISS_NAMES[each.limit], *figures]
            for each in plan.found
            for figures in [_cells(each.figures)]
        ),
    )
    print("", *caveats, plan.advice(), sep="\n")
    results = [asdict(each) | {"layout": _as_json(each.layout)} for each in plan.found]
    _conclude(scenario, plan.window, caveats, results, best.layout if best else None)
    if settings.plot:
        _plot(plan.found, f"{settings.model} on {settings.gpus} GPUs, simulated", settings.plot)


def report_size(scenario: Scenario, rate: float, window: int, tried: Verdicts) -> None:
    """A tie goes to colocated workers, which need no link."""
    layouts = sorted(tried, key=lambda layout: (layout.gpus, layout.order))
    met = {each: figures for each in layouts if isinstance(figures := tried[each], TrialFigures)}
    best = next(iter(met), None)
    caveats = _caveats(scenario, layouts, deciding_requests(window))
    caveats += _window_caveats(scenario, window, rate, met[best] if best else None)
    misses = {each: miss for each in layouts if isinstance(miss := tried[each], str)}
    print_table(
        f"{_heading(scenario, layouts, window)}, {rate:g} a second\n{_targets(scenario)}",
        ("", "GPUs", "missed because of", *FIGURES),
        (
            [each, each.gpus, MISS_NAMES[misses[each]] if each in misses else None, *figures]
            for each in layouts
            for figures in [_cells(met.get(each))]
        ),
    )
    if not best:
        advice = _why_none(f"with up to {layouts[-1].gpus} GPUs", misses.values())
        advice = advice.replace(" or --gpus", "")
    else:
        gpus = f"{best.gpus} GPUs" if best.gpus > 1 else "one GPU"
        advice = f"Recommended: {best}. {rate:g} requests/s need {gpus}, with none spare."
        if other := next((each for each in met if each.colocated != best.colocated), None):
            advice += f" {other} would need {other.gpus}."
    print("", *caveats, advice, sep="\n")
    results = [
        {"layout": _as_json(each), "limit": misses.get(each)}
        | {"figures": asdict(met[each]) if each in met else None}
        for each in layouts
    ]
    _conclude(scenario, window, caveats, results, best)


def report_prediction(
    scenario: Scenario, targets: LatencyTargets, predicted: dict[FleetLayout, Figures]
) -> None:
    settings, requests = scenario.deployment.settings, scenario.workload.requests
    caveats = _caveats(scenario, list(predicted), requests)
    load = f"{settings.rate:g} a second" if settings.rate else f"{settings.concurrency} at once"
    print_table(
        f"{_heading(scenario, list(predicted), requests)}, {load}\nTargets: {targets}",
        ["", *PREDICTED.values()],
        [[layout, *map(figures.get, PREDICTED)] for layout, figures in predicted.items()],
    )
    if caveats:
        print("", *caveats, sep="\n")
    results = [{"layout": _as_json(layout), **figures} for layout, figures in predicted.items()]
    write_json(settings.json, _inputs(scenario, requests, caveats) | {"results": results})


def _conclude(
    scenario: Scenario, window: int, caveats: list[str], results: object, best: FleetLayout | None
) -> None:
    """Says how to run the recommended layout, and writes the files."""
    settings = scenario.deployment.settings
    command = values = None
    if best:
        values = helm_values(settings, best)
        text = HELM_NOTE + yaml.safe_dump(values, sort_keys=False)
        if settings.helm_values:
            settings.helm_values.write_text(text)
        if best.gpus <= settings.gpus_per_host:
            command = up_command(settings, best)
            print(f"\n{command}")
        else:
            print(f"\n{text}", end="")
    answer = {"recommended": best and _as_json(best), "command": command, "helm_values": values}
    write_json(settings.json, _inputs(scenario, window, caveats) | {"results": results} | answer)


def _cells(figures: TrialFigures | None) -> list[float | None]:
    if not figures:
        return [None] * len(FIGURES)
    latencies = figures.first_token_p90_ms, figures.mean_gap_p90_ms, figures.gap_p99_ms
    return [*latencies, figures.cached_share * 100, figures.retractions_per_request * 100]


def _as_json(layout: FleetLayout) -> dict[str, object]:
    fields = asdict(layout)
    for role in "prefill_ranks", "decode_ranks":
        fields[role] = {name: fields[role][name] for name in SIZES}
    return fields | {"gpus": layout.gpus}


def _heading(scenario: Scenario, layouts: list[FleetLayout], requests: int) -> str:
    deployment, workload = scenario.deployment, scenario.workload
    settings, costs = deployment.settings, deployment.costs
    divisions = [each.decode_ranks for each in layouts]
    divisions += [each.prefill_ranks for each in layouts if each.prefill]
    pools = (
        f"{deployment.worker(ranks).kv_tokens:,} with {describe(ranks)}"
        + (" in each group" if ranks.dp_attention else "")
        for ranks in dict.fromkeys(divisions)
    )
    lengths = f"{workload.input_tokens} tokens in and {workload.output_tokens} out"
    fleet = f"{settings.gpus} x {costs.device}" if settings.gpus else costs.device
    return (
        f"Simulated: {settings.model} on {fleet}, with links of {settings.link_gb_per_s:g} GB/s\n"
        f"KV tokens: {'; '.join(pools)}\n"
        f"Step costs: from {costs.source}\n"
        f"Traffic: {requests:,} requests of {settings.trace.name if settings.trace else lengths}"
    )


def _targets(scenario: Scenario) -> str:
    settings = scenario.deployment.settings
    tail = f", and p{settings.gap_percentile:g} ITL" if settings.gap_percentile else ""
    return (
        f"Targets, for {GOOD_PERCENT}% of requests: TTFT of {settings.judged_ttft_ms:g} ms; "
        f"mean ITL{tail} of {settings.gap_ms:g} ms"
    )


def _caveats(scenario: Scenario, layouts: list[FleetLayout], requests: int) -> list[str]:
    settings, caveats = scenario.deployment.settings, list(scenario.caveats)
    if any(layout.gpus > layout.prefill + layout.decode for layout in layouts):
        caveats.append(
            f"The collectives' times are assumed: {settings.collective_us:g} microseconds each, "
            f"and {settings.nvlink_gb_per_s:g} GB/s within a host of {settings.gpus_per_host} GPUs."
        )
    if settings.kv_store_gb:
        caveats.append(
            f"The KV store is taken to move {settings.store_gb_per_s:g} GB/s (--store-gb-per-s). "
            "Without RDMA, expect 1 to 2."
        )
    if settings.trace and requests > len(scenario.traffic):
        caveats.append(f"The trace's {len(scenario.traffic):,} requests repeat, with new prefixes.")
    return caveats


def _window_caveats(
    scenario: Scenario, window: int, rate: float, best: TrialFigures | None
) -> list[str]:
    if best and window * WARM_UP_SHARE / rate < best.request_s:
        return [
            f"The window lasts {window / rate:.2g} s, too short for the fleet to settle: "
            "raise --requests."
        ]
    if not best and (burst := scenario.traffic.largest_burst(window)) > 1:
        return [
            f"Up to {burst} of the trace's requests arrive at one moment, however low the rate."
        ]
    return []


def _inputs(scenario: Scenario, requests: int, caveats: list[str]) -> dict[str, object]:
    deployment = scenario.deployment
    flags = {k: str(v) if isinstance(v, Path) else v for k, v in vars(deployment.settings).items()}
    chosen = {
        "kv_tokens": scenario.estimate.decode[0].worker.kv_tokens,
        "max_model_len": deployment.max_model_len,
        "requests": requests,
        "ttft_ms": deployment.settings.judged_ttft_ms,
    }
    return {
        "simulated": True,
        "device": deployment.costs.device,
        "settings": flags | chosen,
        "caveats": caveats,
    }


def _plot(found: list[Goodput], title: str, path: Path) -> None:
    """A bar is the highest rate that met the targets. Its line ends at the lowest that missed."""
    from matplotlib.figure import Figure  # An optional extra.

    figure = Figure(figsize=(10, 1.5 + 0.3 * len(found)), layout="constrained")
    axes, names = figure.subplots(), [str(each.layout) for each in found]
    rates = [each.rate for each in found]
    axes.barh(names, rates, color=["C1" if each.layout.colocated else "C0" for each in found])
    axes.hlines(names, rates, [each.missed_at for each in found], color="gray")
    axes.set(title=title, xlabel="Goodput, requests/s")
    axes.invert_yaxis()
    figure.savefig(path)
