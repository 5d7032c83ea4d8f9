"""Replays a trace: its times, its lengths, and the prefixes that its requests share."""

import math
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from baton.tools.bench.figures import Figures
from baton.tools.bench.prompts import Prompt, Prompts
from baton.tools.bench.runs import LoadTarget, WorkloadRun
from baton.tools.bench.settings import LoadSettings
from baton.tools.options import number_list
from baton.tools.output import note
from baton.tools.traces import TraceRequest
from baton.tools.workloads import Workload

MIN_FILLER_TOKENS = 1 << 16


@dataclass(frozen=True)
class Selection:
    """The requests to replay, and what was done to make them fit the context."""

    requests: list[TraceRequest]
    max_model_len: int | None
    skipped: int = 0
    clipped: int = 0


def select(trace: list[TraceRequest], context: int | None, overlong: str | None) -> Selection:
    if context is None:
        if overlong:
            raise ValueError(
                "the server does not say how long its context is: give --max-model-len"
            )
        note("warning: without --max-model-len, requests beyond the server's context will fail")
        return Selection(trace, None)
    fitting = [r for r in trace if r.prompt_tokens + r.output_tokens <= context]
    beyond = len(trace) - len(fitting)
    problem = f"{beyond:,} of {len(trace):,} requests exceed the context of {context:,} tokens"
    if not beyond:
        return Selection(trace, context)
    if overlong == "clip":
        note(f"{problem}, and are clipped")
        return Selection([_clip(request, context) for request in trace], context, clipped=beyond)
    if not fitting:
        raise ValueError(f"{problem}: give --overlong clip")
    if overlong == "skip":
        note(f"{problem}, and are skipped")
        return Selection([replace(r, at=r.at - fitting[0].at) for r in fitting], context, beyond)
    raise ValueError(f"{problem}: give --overlong skip or --overlong clip")


def _clip(request: TraceRequest, context: int) -> TraceRequest:
    """Cuts the prompt's end, to keep its prefix, and the answer only beyond half the context."""
    prompt = min(request.prompt_tokens, context - min(request.output_tokens, context // 2))
    blocks = request.blocks[: math.ceil(prompt / request.block_tokens)]
    output = min(request.output_tokens, context - prompt)
    return replace(request, prompt_tokens=prompt, output_tokens=output, blocks=blocks)


def plan_replays(trace: list[TraceRequest], settings: LoadSettings) -> list[Workload]:
    """One workload for each speed, with the trace's mean lengths."""
    count, span = len(trace), trace[-1].at
    own_rate = (count - 1) / span if span else None
    if own_rate is None and (settings.rate or settings.speed):
        raise ValueError(f"all {count} requests arrive at once, at any speed: replay more of them")
    if own_rate and settings.rate is not None:
        speeds = [rate / own_rate for rate in number_list("--rate", settings.rate, float)]
    else:
        speeds = number_list("--speed", "1" if settings.speed is None else settings.speed, float)
    prompt = sum(request.prompt_tokens for request in trace) // count
    output = sum(request.output_tokens for request in trace) // count
    return [
        Workload("trace", prompt, output, None, count, own_rate and own_rate * speed, speed=speed)
        for speed in speeds
    ]


class TracePrompts:
    """Prompts that are equal as far as their block ids are, and differ at the very next token.

    A block is a first token, which no other block after the same prefix has, and then a slice of
    one random filler. So a prompt can be built when it is due: an hour of them takes gigabytes.
    """

    def __init__(self, trace: list[TraceRequest], prompts: Prompts[Any]) -> None:
        self._trace, self._prompts = trace, prompts
        self._block_tokens = trace[0].block_tokens
        self._paths: list[list[int]] = []
        """Each request's blocks. Blocks are numbered as they appear."""
        self._firsts: list[object] = []
        """Each block's first token."""
        self.shared_tokens: list[int] = []
        """For each request, how much of its prompt an earlier request had too."""
        self._number_blocks()
        starts = max(len(self._firsts), MIN_FILLER_TOKENS)
        self._filler = prompts.sample(starts + self._block_tokens)
        self._starts = random.sample(range(starts), len(self._firsts))

    def make(self, index: int) -> Prompt:
        items, added = [], self._prompts.added
        for place, block in enumerate(self._paths[index]):
            start, length = self._starts[block], self._block_tokens - (0 if place else added)
            items += [self._firsts[block], *self._filler[start : start + length - 1]]
        return self._prompts.join(items[: max(self._trace[index].prompt_tokens - added, 1)])

    def _number_blocks(self) -> None:
        known: dict[tuple[int, object], int] = {}
        children, items = Counter[int](), self._prompts.items
        for request in self._trace:
            # A request without ids gets new ones. A prompt's first block has the parent -1.
            unknown = (object() for _ in range(0, request.prompt_tokens, self._block_tokens))
            path, parent, old = [], -1, len(known)
            for name in request.blocks or unknown:
                if (parent, name) not in known:
                    known[parent, name] = len(known)
                    children[parent] += 1
                    distinct = items[(parent + children[parent]) % len(items)]
                    self._firsts.append(self._prompts.first() if parent < 0 else distinct)
                path.append(parent := known[parent, name])
            self._paths.append(path)
            shared = sum(block < old for block in path) * self._block_tokens
            self.shared_tokens.append(min(shared, request.prompt_tokens))


class Replay(WorkloadRun):
    """Every run has new prompts, so it gains nothing from the one before."""

    def __init__(self, target: LoadTarget, workload: Workload, trace: list[TraceRequest]) -> None:
        super().__init__(target, workload)
        self._trace, self._prompts = trace, TracePrompts(trace, target.prompts)

    def arrivals(self) -> Iterator[float]:
        assert self.workload.speed
        return (request.at / self.workload.speed for request in self._trace)

    async def send(self, index: int, due: float | None) -> None:
        request = self._trace[index]
        exchange = self.target.exchange(self._prompts.make(index), request.output_tokens)
        await self.request(exchange, due)
        self.read(exchange, request.prompt_tokens, request.output_tokens)

    def finish(self) -> Figures:
        # With shared prefixes any request may hit the cache, since a later one can overtake it.
        self.unshared = [] if any(self._prompts.shared_tokens) else self.answers
        total = sum(request.prompt_tokens for request in self._trace)
        return {"repeated_share": sum(self._prompts.shared_tokens) / total}
