"""Draws latency against load."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

from baton.tools.bench.figures import Result

PANELS = (("first_token", "Time to first token, ms"), ("gap", "Gap between tokens, ms"))


def draw(results: list[Result], title: str, path: Path) -> None:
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
