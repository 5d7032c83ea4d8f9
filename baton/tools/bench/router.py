"""`baton bench router`: what a real router can stream when workers and clients are no limit."""

import asyncio
import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from statistics import median

import httpx
import psutil
import uvloop

from baton.tools.bench.client import Client, Exchange, completion_request, expect_answer
from baton.tools.bench.prompts import TextPrompts, load_tokenizer
from baton.tools.bench.settings import MAX_STREAMS, RouterBenchSettings
from baton.tools.bench.simulated import (
    ENDLESS_TOKENS,
    MODEL_NAME,
    SharedCounters,
    SimulatedModel,
    StandInProcess,
    count_streams,
    simulated_workers,
    tiny_tokenizer,
)
from baton.tools.options import check_writable, number_list, refuse_infinite
from baton.tools.output import note, print_table, write_json
from baton.tools.processes import child
from baton.up.process import Process, allow_many_sockets, baton_command, reserve_port
from common.wire.address import Address
from common.wire.info import Role
from router.environment import API_KEY_VARIABLES

START_SECONDS = 120
# The load beside the long prompts is light, so that a backlog cannot cause a pause.
WATCHED_STREAMS = 32
WATCHED_STEP_SECONDS = 0.01
QUIET_SECONDS = 0.5
LONG_PROMPTS = 3

ROWS = (
    ("tokens/s", "tokens_per_s"),
    ("tokens per event", "tokens_per_event"),
    ("cores used by the router", "router_cores"),
    ("  by the busiest client", "busiest_client_cores"),
    ("  by the busiest worker", "busiest_worker_cores"),
    ("long prompt's answer, ms", "long_prompt_ms"),
    ("longest ITL meanwhile, ms", "longest_gap_ms"),
    ("longest ITL before it, ms", "quiet_longest_gap_ms"),
)


def run_router_bench(settings: RouterBenchSettings) -> None:
    refuse_infinite(settings)
    counts = number_list("--processes", settings.processes, int)
    check_writable(settings.json)
    allow_many_sockets()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the router is stopped too.
    tokenizer = load_tokenizer(settings.tokenizer) if settings.tokenizer else tiny_tokenizer()
    model, prompts = SimulatedModel.of(tokenizer), TextPrompts(tokenizer)
    results: list[dict[str, float]] = []
    report = {
        "workers": "simulated",
        "streams": settings.streams,
        "step_ms": settings.step_ms,
        "long_prompt_tokens": settings.long_prompt_tokens,
        "cores": len(os.sched_getaffinity(0)),
        "results": results,
    }
    for processes in counts:
        results.append({"processes": processes} | _measure(settings, processes, model, prompts))
        write_json(settings.json, report)
    print_table(
        f"The router against simulated workers, on {report['cores']} cores\n"
        f"Rate over {settings.streams:,} streams; ITL in {WATCHED_STREAMS} streams with steps of "
        f"{WATCHED_STEP_SECONDS * 1000:g} ms, around a prompt of "
        f"{settings.long_prompt_tokens:,} tokens",
        ["router processes", *map(str, counts)],
        ([label, *(result[name] for result in results)] for label, name in ROWS),
    )


def _measure(
    settings: RouterBenchSettings, processes: int, model: SimulatedModel, prompts: TextPrompts
) -> dict[str, float]:
    shared = SharedCounters(settings.streams, WATCHED_STEP_SECONDS)
    roles: list[Role] = ["prefill"]
    roles += ["decode"] * settings.decode_workers
    note(f"--processes {processes}: starting")
    with (
        simulated_workers(roles, model, shared) as workers,
        running_router(workers, processes) as (router, pid),
    ):
        note(f"--processes {processes}: long prompts")
        stalls = uvloop.run(_stalls(router, prompts, settings.long_prompt_tokens))
        note(f"--processes {processes}: {settings.streams} streams")
        clients = min(settings.clients or processes + 1, settings.streams)
        return _rate(settings, clients, shared, router, pid, workers) | stalls


@contextmanager
def running_router(workers: list[StandInProcess], processes: int) -> Iterator[tuple[Address, int]]:
    """A real router's address and process id, once all its processes are ready."""
    reservation = reserve_port()
    address = Address(*reservation.getsockname())
    flags = [f"--port={address.port}", f"--processes={processes}", "--log-level=warning"]
    flags += [f"--{worker.role}={worker.address}" for worker in workers]
    flags += [f"--max-requests={MAX_STREAMS + WATCHED_STREAMS}", "--drain-timeout=0"]
    keyless = {name: value for name, value in os.environ.items() if name not in API_KEY_VARIABLES}
    router = Process(baton_command("router", *flags), keyless, note)

    def ready(http: httpx.Client) -> bool:
        if router.exit_code() is not None:
            raise ValueError("the router did not start, for the reason above")
        with suppress(httpx.TransportError):
            seen = (http.get(f"http://{w.address}/stats").json()["routers"] for w in workers)
            # Each new connection reaches one of the processes, at random.
            probes = (http.get(f"http://{address}/ready") for _ in range(8 * processes))
            return min(seen) >= processes and all(probe.is_success for probe in probes)
        return False

    try:
        with httpx.Client(headers={"Connection": "close"}, trust_env=False) as http:
            _wait_until(lambda: ready(http), "the router was not ready")
        yield address, router.pid
    finally:
        router.signal(signal.SIGTERM)  # So that it removes its temporary files.
        router.exit_code(wait=5)
        router.kill()
        reservation.close()


def _rate(
    settings: RouterBenchSettings,
    clients: int,
    shared: SharedCounters,
    router: Address,
    router_pid: int,
    workers: list[StandInProcess],
) -> dict[str, float]:
    shared.step_seconds.value = 0.1  # Slowly while the streams are being opened.
    with ExitStack() as stack:
        shares = (range(first, settings.streams, clients) for first in range(clients))
        counters = [
            stack.enter_context(child("client", count_streams, router, share, shared))
            for share in shares
        ]

        def streaming() -> bool:
            if not all(counter.is_alive() for counter in counters):
                raise ValueError("a client failed, for the reason above")
            return all(shared.tokens_received)

        def totals() -> list[float]:
            """The time, tokens, merged tokens, and the CPU time of router, clients and workers."""
            streaming()
            pids = [router_pid, *(c.pid or 0 for c in counters), *(w.pid for w in workers)]
            cpu = map(_cpu_seconds, pids)
            return [time.monotonic(), sum(shared.tokens_received), sum(shared.tokens_merged), *cpu]

        _wait_until(streaming, "not every stream had a token")
        shared.step_seconds.value = settings.step_ms / 1000
        time.sleep(0.3)
        before = totals()
        time.sleep(settings.seconds)
        seconds, tokens, merged, *cpu = (b - a for a, b in zip(before, totals(), strict=True))
    events = tokens - merged
    if events <= 0:
        raise ValueError(f"no token arrived in {settings.seconds:g} s: raise --seconds")
    return {
        "tokens_per_s": tokens / seconds,
        "tokens_per_event": tokens / events,
        "router_cores": cpu[0] / seconds,
        "busiest_client_cores": max(cpu[1 : 1 + clients]) / seconds,
        "busiest_worker_cores": max(cpu[1 + clients :]) / seconds,
    }


async def _stalls(router: Address, prompts: TextPrompts, prompt_tokens: int) -> dict[str, float]:
    """How long other streams pause while the router tokenizes long prompts."""

    def exchanges(count: int, prompt_tokens: int, output_tokens: int) -> list[Exchange]:
        texts = (prompts.make(prompt_tokens) for _ in range(count))
        return [Exchange(completion_request(MODEL_NAME, text, output_tokens)) for text in texts]

    watched = exchanges(WATCHED_STREAMS, 8, ENDLESS_TOKENS)
    long = exchanges(LONG_PROMPTS, prompt_tokens, 2)
    async with Client(str(router), None, START_SECONDS) as client, client.streaming(watched):
        while not all(exchange.times or exchange.ended for exchange in watched):
            await asyncio.sleep(0.05)
        quiet = time.perf_counter()
        await asyncio.sleep(QUIET_SECONDS)
        for exchange in long:
            await client.send(exchange)
        await asyncio.sleep(5 * WATCHED_STEP_SECONDS)
        end = time.perf_counter()
        ended = [exchange for exchange in watched if exchange.ended]
    if ended:
        raise ValueError(f"a stream ended early with {ended[0].error or ended[0].reads[-2:]}")
    answers = [expect_answer(exchange, 2) for exchange in long]
    return {
        "long_prompt_ms": median(answer.seconds for answer in answers) * 1000,
        "longest_gap_ms": _longest_itl(watched, long[0].started, end) * 1000,
        "quiet_longest_gap_ms": _longest_itl(watched, quiet, long[0].started) * 1000,
    }


def _longest_itl(streams: list[Exchange], start: float, end: float) -> float:
    """Among the waits for a token that ended in this period, or were open at its end."""
    return max(
        after - before
        for stream in streams
        for before, after in itertools.pairwise([*(at for at in stream.times if at < end), end])
        if after > start
    )


def _cpu_seconds(pid: int) -> float:
    """Of a process and all its descendants."""
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])


def _wait_until(condition: Callable[[], bool], otherwise: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise ValueError(f"{otherwise} after {START_SECONDS} s")
        time.sleep(0.05)
