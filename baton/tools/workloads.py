"""The named workloads, and what the flags make of them."""

from dataclasses import dataclass, replace

from baton.tools.bench import BenchError
from baton.tools.bench.settings import LoadSettings, positive_numbers, refuse_flags


@dataclass(frozen=True)
class LatencyTargets:
    """What makes a request good. None sets no limit."""

    first_token_ms: float
    ms_per_prompt_token: float = 0.0
    """Added to `first_token_ms`."""
    mean_gap_ms: float | None = None
    longest_pause_ms: float | None = None

    def __str__(self) -> str:
        text = f"first token in {self.first_token_ms:g} ms"
        if self.ms_per_prompt_token:
            text += f" plus 1 s for each {1000 / self.ms_per_prompt_token:,.0f} prompt tokens"
        if self.mean_gap_ms is not None:
            text += f", mean gap of {self.mean_gap_ms:g} ms"
        if self.longest_pause_ms is not None:
            text += f", no pause over {self.longest_pause_ms:g} ms"
        return text


@dataclass(frozen=True)
class Workload:
    """Either `concurrency` requests are open at all times, or they arrive at `rate` a second."""

    name: str
    input_tokens: int
    output_tokens: int
    concurrency: int | None
    requests: int
    """Or conversations, each of `turns` requests."""
    rate: float | None = None
    turns: int = 1
    turn_tokens: int = 0
    """What each turn of a conversation adds to the prefix of `input_tokens`, before its answer."""
    speed: float | None = None
    """For a trace, how much faster than recorded. Its lengths and rate are means."""
    mix: tuple[tuple[int, int], ...] = ()
    """Prompt lengths and how often each comes, where they differ. `input_tokens` is their mean."""
    targets: LatencyTargets | None = None
    """Its own, which replace those of the flags."""

    @property
    def load(self) -> str:
        if self.speed:
            return f"{self.speed:.3g}x" + (f", {self.rate:.3g}/s" if self.rate else "")
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"

    def prompt_lengths(self) -> list[int]:
        """One for each request, in the proportions of `mix`."""
        pool = [tokens for tokens, count in self.mix for _ in range(count)] or [self.input_tokens]
        return [pool[int((i + 0.5) * len(pool) / self.requests)] for i in range(self.requests)]

    def warm_up(self) -> "Workload":
        """Prompts of the same lengths, so that the same kernels run, but few and briefly."""
        few = len(self.mix) or min(self.concurrency or self.requests, 4)
        brief = Workload(self.name, self.input_tokens, min(self.output_tokens, 8), few, few)
        mix = tuple((tokens, 1) for tokens, _ in self.mix)
        return replace(brief, turns=min(self.turns, 2), turn_tokens=self.turn_tokens, mix=mix)


NAMED = (
    Workload("single", 128, 256, concurrency=1, requests=3),
    Workload("handoff", 8192, 4, concurrency=1, requests=5),
    Workload("prefill", 4096, 1, concurrency=8, requests=48),
    Workload("batch", 256, 512, concurrency=128, requests=128),
    Workload("chat", 1024, 256, concurrency=64, requests=192),
)
"""What `all` stands for. None of them gains from a prefix cache."""
OTHERS = (
    Workload("long", 32_768, 64, concurrency=1, requests=2),
    Workload("mid", 512, 256, concurrency=16, requests=32),
    Workload(
        "mixed",
        2202,
        200,
        concurrency=None,
        requests=120,
        rate=8,
        mix=((512, 84), (4096, 30), (16_384, 6)),
        targets=LatencyTargets(250, ms_per_prompt_token=1000 / 16_384, longest_pause_ms=50),
    ),
    Workload("conversation", 8000, 128, 1, requests=3, turns=10, turn_tokens=128),
)
CUSTOM = Workload("custom", 256, 64, concurrency=4, requests=16)


def plan(settings: LoadSettings) -> list[Workload]:
    """Each chosen workload at each load, with the flags overriding its shape. None for a trace."""
    settings.check()
    if settings.trace:
        return []
    shapes = [
        replace(
            base,
            input_tokens=settings.input_tokens or base.input_tokens,
            output_tokens=settings.output_tokens or base.output_tokens,
            requests=settings.requests or base.requests,
            turns=(base.turn_tokens and settings.turns) or base.turns,
            turn_tokens=base.turn_tokens and (settings.turn_tokens or base.turn_tokens),
        )
        for base in _chosen(settings.workload)
    ]
    if (settings.turns or settings.turn_tokens) and not any(s.turn_tokens for s in shapes):
        raise BenchError("--turns and --turn-tokens are for --workload conversation")
    if any(shape.mix for shape in shapes):
        refuse_flags(settings, ["input_tokens"], "on mixed, which has lengths of its own")
    if all(shape.targets for shape in shapes):
        flags = ["ttft_target_ms", "gap_target_ms"]
        refuse_flags(settings, flags, "on mixed, which has targets of its own")
    return [workload for shape in shapes for workload in _sweep(shape, settings)]


def flag_targets(settings: LoadSettings) -> LatencyTargets:
    return LatencyTargets(settings.ttft_target_ms, mean_gap_ms=settings.gap_target_ms)


def _chosen(lists: list[str] | None) -> list[Workload]:
    if not lists:
        return [CUSTOM]
    known = {workload.name: [workload] for workload in (*NAMED, *OTHERS)}
    known["all"] = list(NAMED)
    names = ",".join(lists).split(",")
    try:
        return [workload for name in names for workload in known[name.strip()]]
    except KeyError as name:
        raise BenchError(f"there is no workload {name}: choose from {', '.join(known)}") from None


def _sweep(shape: Workload, settings: LoadSettings) -> list[Workload]:
    if settings.rate is not None:
        rates = positive_numbers("--rate", settings.rate, float)
        return [replace(shape, concurrency=None, rate=rate) for rate in rates]
    if settings.concurrency is None:
        at_once = shape.concurrency and min(shape.concurrency, shape.requests)
        return [replace(shape, concurrency=at_once)]
    levels = positive_numbers("--concurrency", settings.concurrency, int)
    if settings.requests and settings.requests < max(levels):
        raise BenchError(
            f"{settings.requests} requests cannot be {max(levels)} at once: raise --requests"
        )
    return [
        replace(shape, concurrency=n, rate=None, requests=max(shape.requests, n)) for n in levels
    ]
