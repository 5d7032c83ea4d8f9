"""`baton bench transfer --url`: the time from a prefill's end until decode has the pages."""

import statistics

import uvloop

from baton.tools.bench.client import Client, Exchange, completion_request, expect_answer
from baton.tools.bench.prompts import IdPrompts
from baton.tools.bench.settings import TransferSettings
from baton.tools.bench.workers import WorkerCounters, parse_workers
from baton.tools.options import check_writable
from baton.tools.output import Progress, print_table, write_json
from common.wire.secret import Secret

OUTPUT_TOKENS = 2
"""The shortest answer that needs a hand-off."""
MAX_TOKEN_ID = 255
"""Every vocabulary has the ids up to this."""
TIMEOUT_SECONDS = 600
COUNTERS = ("handoffs", "handoff_tail_seconds", "kv_bytes_received")


def run_tail_bench(settings: TransferSettings) -> None:
    check_writable(settings.json)
    if not settings.url or not settings.decode:
        raise ValueError("--url needs --decode host:port; the router's GET /workers lists them")
    workers = WorkerCounters(parse_workers(settings.decode), Secret.load(settings.secret_file))
    runs = uvloop.run(_measure(settings, settings.url, workers))
    median = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    write_json(settings.json, {"tokens": settings.tokens, "median": median, "runs": runs})
    rows = (
        ("end of prefill to ready on decode, ms", "tail_ms"),
        ("TTFT, ms", "first_token_ms"),
        ("second token, ms", "second_token_ms"),
        ("KV cache moved, MB", "megabytes"),
    )
    print_table(
        f"{settings.runs} hand-offs of {settings.tokens:,} tokens at {settings.url}",
        ["", "median", "most"],
        ([label, median[name], max(run[name] for run in runs)] for label, name in rows),
    )


async def _measure(
    settings: TransferSettings, url: str, workers: WorkerCounters
) -> list[dict[str, float]]:
    prompts = IdPrompts(MAX_TOKEN_ID)
    progress, runs = Progress("hand-offs", settings.runs + 1), []
    async with Client(url, settings.api_key, TIMEOUT_SECONDS) as client:
        model = await client.first_model()
        for _ in range(settings.runs + 1):
            prompt = prompts.make(settings.tokens)
            exchange = Exchange(completion_request(model, prompt, OUTPUT_TOKENS))
            before = workers.stats(*COUNTERS)
            await client.send(exchange)
            runs.append(_figures(exchange, before, workers.stats(*COUNTERS)))
            progress.advance()
    return runs[1:]  # The first also opens the connection between the workers.


def _figures(
    exchange: Exchange, before: dict[str, float], after: dict[str, float]
) -> dict[str, float]:
    answer = expect_answer(exchange, OUTPUT_TOKENS)
    if answer.was_cached:
        raise ValueError(
            f"the cluster had cached {answer.cached_tokens} tokens of a prompt that was meant to "
            "be new, so this was no whole hand-off: start its workers with --no-prefix-cache"
        )
    first, second = answer.arrivals
    handoffs, tail_seconds, moved = (after[name] - before[name] for name in COUNTERS)
    if handoffs != 1:
        raise ValueError(
            f"the decode workers counted {handoffs:g} hand-offs during one request: the cluster "
            "must be idle and have a prefill worker, and --decode must name all decode workers"
        )
    return {
        "tail_ms": tail_seconds * 1000,
        "first_token_ms": first * 1000,
        "second_token_ms": second * 1000,
        "megabytes": moved / 1e6,
    }
