"""Draws goodput against the split, and against a colocated worker's chunk size.

A point is the highest rate that met the targets, and its line ends at the lowest that missed them.
"""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from baton.tools.plan.search import Goodput


def draw(found: list[Goodput], title: str, path: Path) -> None:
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
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_xlabel(label)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    row[0].set_ylabel("Goodput, requests/s")
    row[0].set_ylim(0, 1.1 * max(each.missed_at for each in found))
    figure.savefig(path)
