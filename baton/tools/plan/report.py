"""What a plan recommends, as a table, a plot and JSON."""

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from baton.tools.output import print_table, write_json
from baton.tools.plan.fleet import FleetLayout
from baton.tools.plan.scenario import Scenario
from baton.tools.plan.search import Goodput
from baton.tools.plan.settings import PlanSettings
from baton.tools.plan.trial import GOOD_PERCENT, WARM_UP_SHARE, Miss, judged_range

COLUMNS = (
    "",
    "goodput, requests/s",
    "missed at",
    "because of",
    "TTFT p90, ms",
    "mean ITL p90, ms",
    "cached, %",
    "retracted, %",
)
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
        """A tie goes to the first, whose smaller chunks pause streams the least."""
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
            ((miss, _),) = Counter(each.limit for each in self.found).most_common(1)
            return (
                "No layout met the targets at any rate that was tried. "
                f"Most missed for their {MISS_NAMES[miss]}: raise {REMEDIES[miss]}."
            )
        layout, other = best.layout, self.best(not best.layout.colocated)
        text = f"Recommended: {layout}, for {best.rate:,.4g} requests/s."
        if other and other.rate == best.rate:
            text += f" {other.layout} is within {self.precision * 100:g}% of it, but needs a link."
        elif other:
            kind = "Colocated" if layout.colocated else "Splitting"
            text += f" {kind} is better: {best.rate / other.rate:.2f} times {other.layout}."
        if layout.colocated:
            flags = f"--chunk-tokens {layout.chunk_tokens} --itl-target-ms 0"
            return f"{text}\nRun decode workers only, with {flags}."
        return text


def report_goodput(settings: PlanSettings, scenario: Scenario, plan: FleetPlan) -> None:
    caveats, best = _caveats(settings, scenario, judged_range(plan.window).stop), plan.recommended
    if best and best.figures and plan.window * WARM_UP_SHARE / best.rate < best.figures.request_s:
        caveats.append(
            f"The window lasts {plan.window / best.rate:.2g} s, too short for the fleet to settle: "
            "raise --requests."
        )
    if not best and (burst := scenario.traffic.largest_burst(plan.window)) > 1:
        caveats.append(
            f"Up to {burst} of the trace's requests arrive at one moment, however low the rate."
        )
    tail = f", and p{settings.gap_percentile:g} ITL" if settings.gap_percentile else ""
    print_table(
        f"{_heading(settings, scenario, plan.window)}\nTargets, for {GOOD_PERCENT}% of requests: "
        f"TTFT of {settings.ttft_ms:g} ms; mean ITL{tail} of {settings.gap_ms:g} ms",
        COLUMNS,
        map(_row, plan.found),
    )
    print("", plan.advice(), *caveats, sep="\n")
    write_json(
        settings.json,
        _inputs(settings, scenario, plan.window, caveats)
        | {
            "results": [asdict(each) for each in plan.found],
            "recommended": best and asdict(best.layout),
        },
    )
    if settings.plot:
        _plot(plan.found, f"{settings.model} on {settings.gpus} GPUs, simulated", settings.plot)


def report_throughput(
    settings: PlanSettings,
    scenario: Scenario,
    requests: int,
    rates: dict[FleetLayout, dict[str, float]],
) -> None:
    caveats = _caveats(settings, scenario, requests)
    print_table(
        f"{_heading(settings, scenario, requests)}, {settings.concurrency} at once",
        ["", "requests/s", "prompt tokens/s", "output tokens/s"],
        [[layout, *figures.values()] for layout, figures in rates.items()],
    )
    if caveats:
        print("", *caveats, sep="\n")
    results = [{"layout": asdict(layout), **figures} for layout, figures in rates.items()]
    write_json(settings.json, _inputs(settings, scenario, requests, caveats) | {"results": results})


def _row(found: Goodput) -> list[object]:
    limit = MISS_NAMES[found.limit]
    if not (figures := found.figures):
        return [found.layout, None, found.missed_at, limit, *[None] * 4]
    shares = figures.cached_share * 100, figures.retractions_per_request * 100
    latencies = figures.first_token_p90_ms, figures.mean_gap_p90_ms
    return [found.layout, found.rate, found.missed_at, limit, *latencies, *shares]


def _heading(settings: PlanSettings, scenario: Scenario, requests: int) -> str:
    costs, deployment, first = scenario.costs, scenario.deployment, scenario.traffic.window(1)[0]
    lengths = f"{first.prompt_tokens} tokens in and {first.output_tokens} out"
    return (
        f"Simulated: {settings.model} on {settings.gpus} x {costs.device}, with "
        f"{deployment.kv_tokens:,} KV tokens each and links of {settings.link_gb_per_s:g} GB/s\n"
        f"Step costs: from {costs.source}\n"
        f"Traffic: {requests:,} requests of {settings.trace.name if settings.trace else lengths}"
    )


def _caveats(settings: PlanSettings, scenario: Scenario, requests: int) -> list[str]:
    if settings.trace and requests > len(scenario.traffic):
        repeats = f"The trace's {len(scenario.traffic):,} requests repeat, with new prefixes."
        return [*scenario.caveats, repeats]
    return list(scenario.caveats)


def _inputs(
    settings: PlanSettings, scenario: Scenario, requests: int, caveats: list[str]
) -> dict[str, object]:
    flags = asdict(settings)
    paths = {name: flags[name] and str(flags[name]) for name in ("trace", "costs", "json", "plot")}
    deployment = scenario.deployment
    chosen = {"kv_tokens": deployment.kv_tokens, "max_model_len": deployment.max_model_len}
    return {
        "simulated": True,
        "device": scenario.costs.device,
        "settings": flags | paths | chosen | {"requests": requests},
        "caveats": caveats,
    }


def _plot(found: list[Goodput], title: str, path: Path) -> None:
    """Goodput against the split, and against a colocated worker's chunk size.

    A point is the highest rate that met the targets, and its line ends at the lowest that missed.
    """
    from matplotlib.figure import Figure  # An optional extra.

    splits = {each.layout.prefill: each.rate for each in found if not each.layout.colocated}
    chunks = {each.layout.chunk_tokens: each.rate for each in found if each.layout.colocated}
    panels = [
        (rates, name, label, color)
        for rates, name, label, color in (
            (splits, "split", "Prefill workers", "C0"),
            (chunks, "colocated", "Chunk size of colocated workers, tokens", "C1"),
        )
        if rates
    ]
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (rates, name, label, color) in zip(row, panels, strict=True):
        points = sorted(point for point in rates.items() if point[1])
        axes.plot([x for x, _ in points], [y for _, y in points], "o-", color=color, label=name)
        for each in found:
            if each.layout.colocated == (rates is chunks):
                place = each.layout.prefill or each.layout.chunk_tokens
                axes.vlines(place, each.rate, each.missed_at, color=color, alpha=0.4)
        for others, other_name, _, other_color in panels:
            if others is not rates and (best := max(others.values())):
                axes.axhline(best, linestyle="--", color=other_color, label=f"best {other_name}")
        if rates is chunks:
            axes.set_xscale("log", base=2)
            axes.set_xticks(list(chunks), [str(chunk) for chunk in chunks])
        else:
            axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.set_xlabel(label)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    row[0].set_ylabel("Goodput, requests/s")
    row[0].set_ylim(0, 1.1 * max(each.missed_at for each in found))
    figure.savefig(path)
