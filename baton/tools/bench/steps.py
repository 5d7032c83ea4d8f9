"""Makes an idle colocated worker take steps of one kind, and reads their time off its counters."""

import asyncio
import time
from collections.abc import Callable

from baton.tools.bench import BenchError
from baton.tools.bench.answers import BadAnswer, read_answer
from baton.tools.bench.client import Exchange
from baton.tools.bench.runs import Endpoint, Unrelated
from baton.tools.bench.workers import Workers
from baton.tools.plan.costs import Observation
from baton.tools.workloads import Workload

COUNTERS = ("steps", "step_seconds", "prefill_tokens", "generated_tokens")
SETTLING_STEPS = 4
"""The first steps at a new size, which may allocate or compile."""
IDLE_SECONDS = 60
NOT_ALONE = "it must be the cluster's only worker, and have no other clients"


class Stepper:
    def __init__(self, target: Endpoint, worker: Workers) -> None:
        self._target, self._worker = target, worker

    async def prompts(self, tokens: int, count: int, at_once: int) -> Observation:
        """The mean step, while prompts are computed and nothing is generated after them."""
        run = Unrelated(self._target, Workload("prompts", tokens, 1, at_once, count))
        before = self._worker.stats(*COUNTERS)
        await run.drive(lambda: None)
        grown = _growth(before, self._worker.stats(*COUNTERS))
        run.finish()
        if run.errors:
            raise BenchError(f"a prompt of {tokens:,} tokens failed: {next(iter(run.errors))}")
        if (grown["prefill_tokens"], grown["generated_tokens"]) != (count * tokens, count):
            raise BenchError(
                f"the worker computed {grown['prefill_tokens']:,.0f} prompt tokens and drew "
                f"{grown['generated_tokens']:,.0f}, not {count * tokens:,} and {count}: {NOT_ALONE}"
            )
        steps = grown["steps"]
        return Observation(
            grown["step_seconds"] / steps,
            prompt_tokens=count * tokens / steps,
            prompt_context=count * tokens * (tokens + 1) / 2 / steps,
        )

    async def decodes(self, rows: int, tokens: int, steps: int, most_output: int) -> Observation:
        """The mean of at least `steps` steps in which all `rows` requests generate."""
        target, start = self._target, self._worker.stats(*COUNTERS)
        exchanges = [target.exchange(target.prompts.make(tokens), most_output) for _ in range(rows)]
        streams = [asyncio.create_task(target.client.send(exchange)) for exchange in exchanges]

        async def until(condition: Callable[[], bool]) -> None:
            while not condition():
                if ended := next((each for each in exchanges if each.ended), None):
                    raise _ended_early(ended, most_output)
                await asyncio.sleep(0.005)

        async def after(count: int) -> dict[str, float]:
            # Asking the worker takes time from its engine, so the steps are counted here.
            goal = _events(exchanges[0]) + count
            await until(lambda: _events(exchanges[0]) >= goal)
            return await asyncio.to_thread(self._worker.stats, *COUNTERS)

        try:
            await until(lambda: all(exchange.reads for exchange in exchanges))
            before = last = await after(SETTLING_STEPS)
            # The tokens that arrive first may be from steps that were taken before.
            while (missing := int(before["steps"] + steps - last["steps"])) > 0:
                last = await after(missing)
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.wait(streams)
        await self._idle()

        grown = _growth(before, last)
        # Workers of the first release do not count guesses.
        if self._worker.get(self._worker.addresses[0], "/stats").json().get("draft_tokens"):
            raise BenchError("baton plan simulates no guesses: fit a worker without --speculative")
        # The counters are not read at one instant, so they may be a step apart.
        if grown["prefill_tokens"] or abs(grown["generated_tokens"] / rows - grown["steps"]) > 1:
            raise BenchError(f"the worker's steps did not each have {rows} rows: {NOT_ALONE}")
        generated = _growth(start, before)["generated_tokens"] + grown["generated_tokens"] / 2
        seconds = grown["step_seconds"] / grown["steps"]
        return Observation.of_decode(rows, tokens + generated / rows, seconds)

    async def _idle(self) -> None:
        """Until the cancelled requests have gone, and the last of their steps has ended."""
        deadline = time.monotonic() + IDLE_SECONDS
        while any(self._worker.stats("requests_active", "kv_tokens_used").values()):
            if time.monotonic() > deadline:
                raise BenchError(f"the worker is still busy after {IDLE_SECONDS} s: {NOT_ALONE}")
            await asyncio.sleep(0.02)


def _growth(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {name: after[name] - before[name] for name in before}


def _events(exchange: Exchange) -> int:
    return sum(data.count(b"data:") for data in exchange.reads)


def _ended_early(exchange: Exchange, output_tokens: int) -> BenchError:
    try:
        read_answer(exchange, output_tokens, None)
    except BadAnswer as error:
        return BenchError(f"a request failed: {error}")
    return BenchError(
        f"a request had all its {output_tokens:,} tokens before its batch was measured: "
        "lower --batch-sizes or --steps"
    )
