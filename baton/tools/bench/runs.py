"""One run of a workload: when its requests go out, and what comes of them."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tokenizers import Tokenizer

from baton.tools.bench.answers import BadAnswer, TimedAnswer, read_answer
from baton.tools.bench.client import Client, Exchange, completion_request
from baton.tools.bench.figures import Figures
from baton.tools.bench.prompts import IdPrompts, Prompt, TextPrompts
from baton.tools.workloads import Workload

SCHEDULE_SEED = 0
"""Every run has the same lengths at the same times, so that two servers get the same load."""


@dataclass(frozen=True)
class Endpoint:
    """A server, and how it is asked."""

    client: Client
    model: str
    prompts: IdPrompts | TextPrompts
    tokenizer: Tokenizer | None
    schema: object

    def exchange(self, prompt: Prompt, output_tokens: int, with_ids: bool = False) -> Exchange:
        return Exchange(
            completion_request(self.model, prompt, output_tokens, self.schema, with_ids)
        )


class Run(ABC):
    def __init__(self, target: Endpoint, workload: Workload) -> None:
        self.target, self.workload = target, workload
        self.answers: list[TimedAnswer] = []
        self.errors = Counter[str]()
        self.unshared: list[TimedAnswer] = []
        """The answers to prompts that no cache can know."""
        self.miscounted: list[tuple[int, int]] = []
        """Prompts' lengths as the server counted them, and as they were meant."""

    async def drive(self, on_done: Callable[[], None]) -> None:
        """Send everything at the workload's load. `on_done` is called for each request."""

        async def in_turn(waiting: Iterator[int]) -> None:
            for index in waiting:
                await self.send(index, None, on_done)

        indices = iter(range(self.workload.requests))
        async with asyncio.TaskGroup() as tasks:
            if self.workload.concurrency:
                for _ in range(self.workload.concurrency):
                    tasks.create_task(in_turn(indices))
            else:
                began = time.perf_counter()
                for index, at in zip(indices, self.arrivals(), strict=False):
                    await asyncio.sleep(began + at - time.perf_counter())
                    tasks.create_task(self.send(index, began + at, on_done))

    def arrivals(self) -> Iterator[float]:
        """In an open loop, the seconds after the start at which each request is due."""
        assert self.workload.rate
        # A Poisson process with a given count is that many uniform times, so the rate is exact.
        draw, count = random.Random(SCHEDULE_SEED + 1), self.workload.requests
        times = sorted(draw.uniform(0, count / self.workload.rate) for _ in range(count))
        return (at - times[0] for at in times)

    @abstractmethod
    async def send(self, index: int, due: float | None, on_done: Callable[[], None]) -> None: ...

    @abstractmethod
    def finish(self) -> Figures:
        """Called once the clock has stopped. Returns the figures of this kind of run alone."""

    def read(
        self, exchange: Exchange, prompt_tokens: int, output_tokens: int
    ) -> TimedAnswer | None:
        try:
            answer = read_answer(exchange, output_tokens, self.target.tokenizer)
        except BadAnswer as error:
            self.errors[str(error)] += 1
            return None
        self.answers.append(answer)
        if answer.prompt_tokens != prompt_tokens:
            self.miscounted.append((answer.prompt_tokens, prompt_tokens))
        return answer


class Unrelated(Run):
    """Prompts that share nothing. They are built before the clock starts, and read after it."""

    def __init__(self, target: Endpoint, workload: Workload) -> None:
        super().__init__(target, workload)
        self._lengths = workload.prompt_lengths()
        random.Random(SCHEDULE_SEED).shuffle(self._lengths)
        prompts = map(target.prompts.make, self._lengths)
        self._exchanges = [target.exchange(prompt, workload.output_tokens) for prompt in prompts]

    async def send(self, index: int, due: float | None, on_done: Callable[[], None]) -> None:
        await self.target.client.send(self._exchanges[index], due)
        on_done()

    def finish(self) -> Figures:
        for exchange, length in zip(self._exchanges, self._lengths, strict=True):
            self.read(exchange, length, self.workload.output_tokens)
        self.unshared = self.answers
        return {}
