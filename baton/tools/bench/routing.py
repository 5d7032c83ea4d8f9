"""Measures the router core's time for a request, and its index, beside a simulated fleet.

Every worker gets the same load whatever the fleet's size, so only scaling shows in the figures.
The time covers all that the core does, heartbeats and cache events included, but no HTTP and no
sockets. Answers have three tokens, since `baton bench router` measures the cost of streaming.
"""

import gc
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Annotated, Any

from typer import Option

from baton.sim.timeline import Timeline
from baton.tools.output import note, print_table
from common.wire import messages as wire
from common.wire.info import Compatibility, Role, WorkerInfo
from common.wire.prefix import KEY_BYTES, Key, page_keys, reusable_pages, root_key
from router.core.actions import Emit, Planned, Replanned, Send
from router.core.dispatcher import Dispatcher, DispatchSettings
from router.core.policy import Routing
from router.core.sequence import RoutedSequence

PAGE_SIZE = 64
VOCABULARY = 100_000
SYSTEM_PROMPTS, SYSTEM_TOKENS = 8, 1024
FIRST_TURN_TOKENS, TURN_TOKENS, TURNS = 1024, 256, 4
CLIENTS_PER_DECODE_WORKER = 8
ANSWER_SECONDS = 2.0
PREFILL_TOKENS_PER_SECOND = 40_000
TICK_SECONDS = 0.1
OUTPUT = [1, 2, 3]


@dataclass(frozen=True)
class RoutingSettings:
    workers: Annotated[
        list[int] | None,
        Option(min=2, help="A fleet's size. It may be repeated. Default: 16, 64 and 256."),
    ] = None
    requests: Annotated[int, Option(min=1, help="Requests to measure for each size.")] = 10_000
    policy: Annotated[Routing, Option(help="The router's flag.")] = DispatchSettings.routing
    cache_index_pages: Annotated[int, Option(min=0, help="The router's flag.")] = (
        DispatchSettings.cache_index_pages
    )
    pool_pages: Annotated[
        int, Option(min=64, help=f"Each worker's cache, in pages of {PAGE_SIZE} tokens.")
    ] = 2048


class _Worker:
    """A cache that is full from the start, and a queue of prompts."""

    def __init__(self, role: Role, number: int, pages: int, random: Random) -> None:
        layout = Compatibility(wire.PROTOCOL_VERSION, "", "", "0", "", "", "", PAGE_SIZE, 1)
        self.address = f"{role}{number}:1"
        self.info = WorkerInfo(
            role=role,
            instance=number,
            state="ready",
            advertise_host=f"{role}{number}",
            message_port=1,
            served_model_name="model",
            vocab_size=VOCABULARY,
            max_model_len=32_768,
            kv_tokens_total=pages * PAGE_SIZE,
            max_running_requests=256,
            compatibility=layout,
            prefix_cache=True,
        )
        self.cache = OrderedDict.fromkeys(random.randbytes(KEY_BYTES) for _ in range(pages))
        self.serial = 1
        self.held: dict[int, int] = {}
        """Each attempt's tokens."""
        self.free_at = 0.0

    def cached_tokens(self, keys: list[Key], length: int) -> int:
        usable = keys[: reusable_pages(length, PAGE_SIZE)]
        lacking = (page for page, key in enumerate(usable) if key not in self.cache)
        return next(lacking, len(usable)) * PAGE_SIZE

    def keep(self, keys: list[Key]) -> wire.CacheChanges:
        added = [key for key in keys if key not in self.cache]
        for key in reversed(keys):
            self.cache[key] = None
            self.cache.move_to_end(key)
        self.serial += 1
        return wire.CacheChanges(self.serial, added, [self.cache.popitem(False)[0] for _ in added])

    def pong(self) -> wire.Pong:
        held, used = list(self.held), sum(self.held.values())
        instance = self.info.instance
        return wire.Pong(instance, "ready", held, len(held), used, cache_serial=self.serial)


class Simulation:
    """Conversations over a few system prompts. A quarter of the workers prefill."""

    def __init__(self, size: int, policy: DispatchSettings, pool_pages: int) -> None:
        self.core = Dispatcher(policy, Random(0), 0.0)
        self.tally: Counter[str] = Counter()
        self.seconds = 0.0
        """Of CPU, spent in the core."""
        self._random, self._time = Random(1), Timeline()
        self._system = [self._tokens(SYSTEM_TOKENS) for _ in range(SYSTEM_PROMPTS)]
        self._round_robin: dict[RoutedSequence, int] = {}
        self._prefilled_at: dict[int, float] = {}
        self._workers: dict[str, _Worker] = {}
        for number in range(size):
            role: Role = "decode" if number % 4 else "prefill"
            worker = _Worker(role, number, pool_pages, self._random)
            self._workers[worker.address] = worker
            self._call(self.core.join, worker.address, worker.info)
        self._tick()
        self._warm_up()

    def run(self, requests: int) -> None:
        """Count anew, until so many requests have been sent."""
        self.tally.clear()
        self.seconds = 0.0
        while self.tally["requests"] < requests:
            self._time.step()

    def _warm_up(self) -> None:
        """The router learns the caches, and conversations come to be spread over their turns."""
        settled = 1.0 + len(self._workers) / 16
        clients = CLIENTS_PER_DECODE_WORKER * (len(self._workers) * 3 // 4)
        for _ in range(clients):
            start = settled + self._random.random() * ANSWER_SECONDS
            self._time.after(start, self._begin, self._random.randrange(TURNS))
        while self._time.now < settled + 2 * ANSWER_SECONDS:
            self._time.step()

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        began = time.process_time()
        method(*arguments)
        actions = self.core.take_actions()
        self.seconds += time.process_time() - began
        for action in actions:
            match action:
                case Send(address, message):
                    self._time.after(0, self._receive, self._workers[address], message)
                case Emit(sequence, _, _, finish) if finish:
                    # Without a pause, a turn would find its last worker the least loaded.
                    pause = self._random.random() * ANSWER_SECONDS
                    self._time.after(pause, self._continue, sequence)
                case Planned(name) | Replanned(name):
                    self.tally[name] += 1

    def _tick(self) -> None:
        self._call(self.core.tick, self._time.now)
        self.tally["index pages"] = max(self.tally["index pages"], self.core.index.pages)
        self._time.after(TICK_SECONDS, self._tick)

    # Clients

    def _tokens(self, length: int) -> list[int]:
        """Only the first few are random, which is enough to give every page a new key."""
        return self._random.choices(range(VOCABULARY), k=4) + [0] * (length - 4)

    def _begin(self, turn: int = 0) -> None:
        prompt = self._random.choice(self._system) + self._tokens(FIRST_TURN_TOKENS)
        self._call(self._submit, prompt, turn)

    def _continue(self, sequence: RoutedSequence) -> None:
        turn = self._round_robin.pop(sequence) + 1
        if turn == TURNS:
            return self._begin()
        self._call(self._submit, sequence.prompt + OUTPUT + self._tokens(TURN_TOKENS), turn)

    def _submit(self, prompt: list[int], turn: int) -> None:
        """With the questions that the API asks of the fleet for each request."""
        fleet = self.core.fleet
        model = None if fleet.not_ready() else fleet.choose_model(None)
        assert model and len(prompt) < fleet.limits(model).pool_tokens
        sequence = RoutedSequence(model, prompt, len(OUTPUT), wire.Sampling())
        self.core.queue.key_spaces(sequence)
        self.core.submit(sequence)
        self._round_robin[sequence] = turn
        self.tally["requests"] += 1

    # Workers

    def _receive(self, worker: _Worker, message: wire.ToWorker) -> None:
        match message:
            case wire.Ping():
                self._send(worker, worker.pong())
            case wire.ListCache():
                self._send(worker, wire.CacheChanges(worker.serial, list(worker.cache), [], True))
            case wire.Prefill() | wire.Generate():
                self._take(worker, message)

    def _take(self, worker: _Worker, order: wire.Prefill | wire.Generate) -> None:
        attempt, length = order.job.attempt, len(order.job.prompt)
        keys = page_keys(order.job.prompt, PAGE_SIZE, root_key("0", ""))
        lacking = length - worker.cached_tokens(keys, length)
        if isinstance(order, wire.Generate) and order.tail is not None and lacking > order.tail:
            return self._send(worker, wire.Failed(attempt, wire.Cause.UNCACHED, ""))
        worker.held[attempt] = length
        if isinstance(order, wire.Generate) and order.source:
            ready_at = self._prefilled_at.pop(attempt)
        else:
            self.tally["prompt tokens"] += length
            self.tally["computed tokens"] += lacking
            ready_at = max(worker.free_at, self._time.now) + lacking / PREFILL_TOKENS_PER_SECOND
            worker.free_at = ready_at
            if isinstance(order, wire.Prefill):
                self._prefilled_at[attempt] = ready_at
        self._time.after(ready_at - self._time.now, self._start, worker, attempt, keys)

    def _start(self, worker: _Worker, attempt: int, keys: list[Key]) -> None:
        if worker.info.role == "prefill":
            del worker.held[attempt]
            self._send(worker, wire.Tokens([attempt], [0], OUTPUT[:1]))
        else:
            self._send(worker, wire.Tokens([attempt] * 2, [0, 1], OUTPUT[:2]))
            seconds = ANSWER_SECONDS * (0.5 + self._random.random())
            self._time.after(seconds, self._end, worker, attempt)
        self._send(worker, worker.keep(keys))

    def _end(self, worker: _Worker, attempt: int) -> None:
        del worker.held[attempt]
        self._send(worker, wire.Tokens([attempt], [2], OUTPUT[2:], {0: "length"}))

    def _send(self, worker: _Worker, message: wire.ToRouter) -> None:
        self._call(self.core.receive, worker.address, message)


def run_routing_bench(settings: RoutingSettings) -> None:
    policy = DispatchSettings(routing=settings.policy, cache_index_pages=settings.cache_index_pages)
    rows = []
    for size in settings.workers or (16, 64, 256):
        note(f"simulating {size} workers")
        simulation = Simulation(size, policy, settings.pool_pages)
        gc.collect()
        gc.freeze()  # Or the core would be charged for walks through the workers' caches.
        simulation.run(settings.requests)
        gc.unfreeze()
        tally = simulation.tally
        rows.append(
            (
                size,
                1e6 * simulation.seconds / tally["requests"],
                f"{size * settings.pool_pages:,}",
                f"{max(tally['index pages'], simulation.core.index.pages):,}",
                100.0 - 100 * tally["computed tokens"] / max(tally["prompt tokens"], 1),
                100 * tally["local_tail"] / tally["requests"],
            )
        )
    columns = "workers", "CPU us a request", "pages cached", "pages in the index"
    title = f"The router's core with the policy {settings.policy}, on simulated workers"
    print_table(title, [*columns, "prompt tokens cached, %", "local tails, %"], rows)
