"""The named workloads, and what the flags make of them."""

from dataclasses import dataclass, replace

from baton.bench import BenchError
from baton.bench.settings import LoadSettings, positive_numbers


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

    @property
    def load(self) -> str:
        if self.speed:
            return f"{self.speed:.3g}x" + (f", {self.rate:.3g}/s" if self.rate else "")
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"

    def warm_up(self) -> "Workload":
        """Prompts of the same length, so that the same kernels run, but few and briefly."""
        few = min(self.concurrency or self.requests, 4)
        brief = Workload(self.name, self.input_tokens, min(self.output_tokens, 8), few, few)
        return replace(brief, turns=min(self.turns, 2), turn_tokens=self.turn_tokens)


NAMED = (
    Workload("single", 128, 256, concurrency=1, requests=3),
    Workload("handoff", 8192, 4, concurrency=1, requests=5),
    Workload("prefill", 4096, 1, concurrency=8, requests=48),
    Workload("batch", 256, 512, concurrency=128, requests=128),
    Workload("chat", 1024, 256, concurrency=64, requests=192),
)
"""What `all` stands for. None of them gains from a prefix cache."""
CONVERSATION = Workload("conversation", 8000, 128, 1, requests=3, turns=10, turn_tokens=128)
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
    return [workload for shape in shapes for workload in _sweep(shape, settings)]


def _chosen(names: str | None) -> list[Workload]:
    if names is None:
        return [CUSTOM]
    known = {workload.name: [workload] for workload in (*NAMED, CONVERSATION)}
    known["all"] = list(NAMED)
    try:
        return [workload for name in names.split(",") for workload in known[name.strip()]]
    except KeyError as name:
        raise BenchError(f"there is no workload {name}: choose from {', '.join(known)}") from None


def _sweep(shape: Workload, settings: LoadSettings) -> list[Workload]:
    if settings.rate is not None:
        rates = positive_numbers("--rate", settings.rate, float)
        return [replace(shape, concurrency=None, rate=rate) for rate in rates]
    if settings.concurrency is None:
        return [replace(shape, concurrency=min(shape.concurrency or 1, shape.requests))]
    levels = positive_numbers("--concurrency", settings.concurrency, int)
    if settings.requests and settings.requests < max(levels):
        raise BenchError(
            f"{settings.requests} requests cannot be {max(levels)} at once: raise --requests"
        )
    return [replace(shape, concurrency=n, requests=max(shape.requests, n)) for n in levels]
