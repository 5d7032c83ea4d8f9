"""The named workloads of `baton bench` and `baton plan`."""

from dataclasses import dataclass, replace

TTFT_TARGET_MS, ITL_TARGET_MS = 1000.0, 50.0
"""The default targets for goodput."""


@dataclass(frozen=True)
class LatencyTargets:
    """What a request must meet for goodput. None sets no limit. The names are JSON keys."""

    first_token_ms: float
    ms_per_prompt_token: float = 0.0
    """Added to `first_token_ms` for each token of the prompt."""
    mean_gap_ms: float | None = None
    longest_pause_ms: float | None = None

    def __str__(self) -> str:
        text = f"TTFT of {self.first_token_ms:g} ms"
        if self.ms_per_prompt_token:
            text += f" plus 1 s for each {1000 / self.ms_per_prompt_token:,.0f} prompt tokens"
        if self.mean_gap_ms is not None:
            text += f", mean ITL of {self.mean_gap_ms:g} ms"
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
    """With several `turns`, the number of conversations."""
    rate: float | None = None
    turns: int = 1
    turn_tokens: int = 0
    """What each turn of a conversation adds to the prefix of `input_tokens`, before its answer."""
    speed: float | None = None
    """For a trace: how much faster than recorded. Its lengths and rate are then means."""
    mix: tuple[tuple[int, int], ...] = ()
    """Prompt lengths and how often each comes, where they differ. `input_tokens` is their mean."""
    targets: LatencyTargets | None = None
    """If set, these replace the targets of the flags."""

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
