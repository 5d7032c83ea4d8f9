"""The results of `baton bench`, as a table, a plot and JSON."""

import itertools
from dataclasses import asdict
from pathlib import Path

from baton.tools.bench.figures import GOOD_SHARE, Result, highest_good_rates
from baton.tools.bench.replay import Selection
from baton.tools.bench.settings import LoadSettings, flag_targets
from baton.tools.output import print_table

ROWS = (
    ("requests/s", "requests_per_s"),
    ("prompt tokens/s", "prompt_tokens_per_s"),
    ("output tokens/s", "output_tokens_per_s"),
    ("TTFT p50, ms", "first_token_p50_ms"),
    ("TTFT p90, ms", "first_token_p90_ms"),
    ("TTFT p99, ms", "first_token_p99_ms"),
    ("second token p50, ms", "second_token_p50_ms"),
    ("second token p99, ms", "second_token_p99_ms"),
    ("ITL p50, ms", "gap_p50_ms"),
    ("ITL p99, ms", "gap_p99_ms"),
    ("longest pause, ms", "longest_pause_ms"),
    ("goodput, requests/s", "goodput_per_s"),
    ("share within targets", "good_fraction"),
)
ROWS_IF_MEASURED = (
    ("share of prompt tokens cached", "cached_share"),
    ("share that the trace repeats", "repeated_share"),
    ("first turn: second token p50, ms", "first_turn_second_token_p50_ms"),
    ("later turns: second token p50, ms", "later_turn_second_token_p50_ms"),
    ("later turns: second token p99, ms", "later_turn_second_token_p99_ms"),
    ("later turns: share cached", "later_turn_cached_share"),
    ("KV cache moved, MB", "kv_megabytes"),
)
PANELS = (("first_token", "TTFT, ms"), ("gap", "ITL, ms"))


def as_json(
    settings: LoadSettings, model: str, results: list[Result], trace: Selection | None
) -> dict[str, object]:
    return {
        "url": settings.url,
        "model": model,
        "keep_alive": settings.keep_alive,
        "json_schema": settings.json_schema and str(settings.json_schema),
        "ttft_target_ms": settings.ttft_target_ms,
        "gap_target_ms": settings.gap_target_ms,
        "trace": trace
        and {
            "file": str(settings.trace),
            "max_model_len": trace.max_model_len,
            "skipped": trace.skipped,
            "clipped": trace.clipped,
        },
        "highest_good_rate": highest_good_rates(results),
        "results": [
            asdict(result.workload)
            | {"failed": result.errors.total(), "errors": result.errors}
            | {"unexpected_hits": result.unexpected_hits}
            | {"median": result.medians(), "runs": result.runs}
            for result in results
        ],
    }


def print_results(
    settings: LoadSettings, model: str, results: list[Result], trace: Selection | None
) -> None:
    workloads = [result.workload for result in results]
    medians = [result.medians() for result in results]
    rows = [*ROWS, *(r for r in ROWS_IF_MEASURED if any(m.get(r[1]) is not None for m in medians))]
    runs = f"median of {settings.runs} runs" if settings.runs > 1 else "one run"
    targets = dict.fromkeys(
        f"Targets of {w.name}: {w.targets}" if w.targets else f"Targets: {flag_targets(settings)}"
        for w in workloads
    )
    print_table(
        "\n".join([f"{model} at {settings.url}, {runs}", *targets]),
        ["", *(workload.name for workload in workloads)],
        [
            ["tokens in/out", *(f"{w.input_tokens}/{w.output_tokens}" for w in workloads)],
            ["load", *(workload.load for workload in workloads)],
            ["requests", *(workload.requests * workload.turns for workload in workloads)],
            ["failed", *(result.errors.total() for result in results)],
            *([label, *(median.get(name) for median in medians)] for label, name in rows),
        ],
    )
    if trace and (trace.skipped or trace.clipped):
        what = f"{trace.skipped:,} skipped" if trace.skipped else f"{trace.clipped:,} clipped"
        print(f"Requests beyond the context of {trace.max_model_len:,} tokens: {what}")
    for name, rate in highest_good_rates(results).items():
        found = "none of those tried" if rate is None else f"{rate:.3g}/s"
        print(f"{name}: the highest rate with {GOOD_SHARE:.0%} within targets is {found}")
    for result in results:
        if result.unexpected_hits:
            print(
                f"WARNING: {result.workload.name}, {result.workload.load}: the server had cached "
                f"part of {result.unexpected_hits} prompts that were meant to be new, "
                "so these figures overstate its speed"
            )


def plot_results(results: list[Result], title: str, path: Path) -> None:
    """Latency against load."""
    from matplotlib.figure import Figure  # An optional extra.

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    units = {"offered a second" if result.workload.rate else "at once" for result in results}
    for axes, (prefix, label) in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        sweeps = itertools.groupby(results, lambda result: result.workload.name)
        for color, (name, sweep) in enumerate(sweeps):
            points = {r.workload.rate or r.workload.concurrency or 0: r.medians() for r in sweep}
            loads = sorted(points)
            for percentile, style in (("p50", "o-"), ("p99", "x--")):
                values = [points[load].get(f"{prefix}_{percentile}_ms") for load in loads]
                line = [float("nan") if value is None else value for value in values]
                axes.plot(loads, line, style, color=f"C{color}", label=f"{name} {percentile}")
        axes.set_xlabel("Requests " + ", or ".join(sorted(units)))
        axes.set_ylabel(label)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
