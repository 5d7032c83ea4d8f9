"""Where the time of a decode step goes, kernel by kernel, on a GPU.

    python scripts/profile_step.py MODEL_FOLDER [ROWS ...]

Each row gets a random prompt and then decodes greedily, so that tokens choose experts as they do
in `baton bench`. Kernels overlap, so each is charged the time from the previous one's end to its
own. Figures are microseconds.
"""

import random
import statistics
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from common.runner.load import Loaded, load
from common.settings import WorkerSettings
from common.step import NO_STATE, StateRun, Step
from common.wire.messages import Sampling

PROMPT, ANSWER, PROFILED, PAGE, PAGES = 512, 128, 16, 64, 12


class Rows:
    def __init__(self, loaded: Loaded, count: int) -> None:
        self.runner, self.length, self.tokens = loaded.runner, PROMPT, []
        self.count = count
        for row in range(count):
            prompt = random.choices(range(loaded.limits.vocab_size), k=PROMPT)
            self.tokens += self.launch([row], prompt, 0, PROMPT)().tokens

    def launch(self, rows, tokens, start, count):
        pages, outcomes = (start + count - 1) // PAGE + 1, []
        step = Step(
            tokens=tokens,
            starts=[start] * len(rows),
            counts=[count] * len(rows),
            pages=[row * PAGES + page for row in rows for page in range(pages)],
            page_starts=[at * pages for at in range(len(rows))],
            decodes=len(rows) if count == 1 else 0,
            samples=list(range(len(rows))),
            samplings=[Sampling(temperature=0)] * len(rows),
        )
        self.add_other_groups(step, rows)
        self.runner.launch(step, outcomes.append)
        return outcomes[-1]

    def add_other_groups(self, step, rows):
        """Each row's pages for windows and states, which lie after those of full attention."""
        cache, table = self.runner.cache, self.count * PAGES
        windows, states = cache.window_width, cache.layout.width("state")
        step.window_pages = [[at + (1 + n) * table for at in step.pages] for n in range(windows)]
        step.window_starts, start, count = step.page_starts, step.starts[0], step.counts[0]
        for at, row in enumerate(rows if states else []):
            first = (1 + windows) * table + row * states
            step.state_pages += range(first, first + states)
            source = at * states if start else NO_STATE
            step.state_runs.append(StateRun(at * count, count, source, at * states))

    def decode(self, steps: int) -> float:
        """The time of a step. Each is launched before the one before it has ended."""
        rows, began = range(len(self.tokens)), time.perf_counter()
        for index in range(steps):
            tokens = [~row for row in rows] if index else self.tokens
            outcome = self.launch(rows, tokens, self.length + index, 1)
        self.tokens, self.length = outcome().tokens, self.length + steps
        return 1e6 * (time.perf_counter() - began) / steps

    def experts_in_use(self) -> list[int]:
        """By layer, in one step outside the graphs."""
        kernels, used = self.runner.model.kernels, []

        def counting(x, routing, *rest, add=kernels.experts_add):
            used.append(len(routing.experts.unique()))
            add(x, routing, *rest)

        with patch.object(kernels, "experts_add", counting), self.runner.without_graphs():
            self.decode(1)
        return used


def kernel_times(rows: Rows) -> dict[str, list[float]]:
    """By the kernel's name and its predecessor's, which tells a layer's products apart."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        rows.decode(PROFILED)
    events = [each for each in profiled.events() if each.device_type == DeviceType.CUDA]
    events.sort(key=lambda each: each.time_range.start)
    times = defaultdict(list)
    for before, event in pairwise(events):
        took = event.time_range.end - before.time_range.end
        times[f"{event.name[:24]} after {before.name[:16]}"].append(took)
    return times


def report(rows: Rows) -> None:
    rows.decode(ANSWER - 32)
    print(f"{len(rows.tokens)} rows: {rows.decode(32):.0f} a step")
    if used := rows.experts_in_use():
        print(f"  experts in use: {statistics.mean(used):.1f} a layer")
    for name, times in kernel_times(rows).items():
        print(f"  {name:48} {len(times) / PROFILED:4.0f} x {statistics.median(times):6.1f}")


def start(model: str, rows: int) -> Loaded:
    sizes = {"max_running_requests": rows}
    settings = WorkerSettings(model, max_model_len=PAGES * PAGE, chunk_tokens=PROMPT, **sizes)
    return load(settings, Path(model), torch.device("cuda", 0))


if __name__ == "__main__":
    counts = [*map(int, sys.argv[2:])] or [1, 16, 128]
    loaded = start(sys.argv[1], max(counts))
    for count in counts:
        report(Rows(loaded, count))
