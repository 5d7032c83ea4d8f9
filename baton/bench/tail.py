"""`baton bench transfer --url`: from a prefill's end until its request is ready on decode."""

import statistics

import httpx
import uvloop

from baton.bench import BenchError
from baton.bench.answers import BadAnswer, read_answer
from baton.bench.client import Client, Exchange, completion_request
from baton.bench.output import Progress, check_writable, print_table, write_json
from baton.bench.prompts import IdPrompts
from baton.bench.settings import TransferSettings
from common.wire.address import Address
from common.wire.secret import Secret

OUTPUT_TOKENS = 2
"""The fewest that need a hand-off."""
MAX_TOKEN_ID = 255
"""Within every vocabulary."""
TIMEOUT_SECONDS = 600
COUNTERS = ("handoffs", "handoff_tail_seconds", "kv_bytes_received")


def run_tail_bench(settings: TransferSettings) -> None:
    check_writable(settings.json)
    if not settings.url or not settings.decode:
        raise BenchError("--url needs --decode host:port; the router's GET /workers lists them")
    workers = [Address.parse(text) for text in settings.decode.split(",")]
    runs = uvloop.run(_measure(settings, settings.url, workers))
    median = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    write_json(settings.json, {"tokens": settings.tokens, "median": median, "runs": runs})
    rows = (
        ("end of prefill to ready on decode, ms", "tail_ms"),
        ("first token, ms", "first_token_ms"),
        ("second token, ms", "second_token_ms"),
        ("KV cache moved, MB", "megabytes"),
    )
    print_table(
        f"{settings.runs} hand-offs of {settings.tokens:,} tokens at {settings.url}",
        ["", "median", "most"],
        ([label, median[name], max(run[name] for run in runs)] for label, name in rows),
    )


async def _measure(
    settings: TransferSettings, url: str, workers: list[Address]
) -> list[dict[str, float]]:
    secret, prompts = Secret.load(settings.secret_file), IdPrompts(MAX_TOKEN_ID)
    progress, runs = Progress("hand-offs", settings.runs + 1), []
    async with Client(url, settings.api_key, TIMEOUT_SECONDS) as client:
        model = await client.first_model()
        for _ in range(settings.runs + 1):
            prompt = prompts.make(settings.tokens)
            exchange = Exchange(completion_request(model, prompt, OUTPUT_TOKENS))
            before = _counters(workers, secret)
            await client.send(exchange)
            runs.append(_figures(exchange, before, _counters(workers, secret)))
            progress.advance()
    return runs[1:]  # The first one pays for the workers' first contact.


def _figures(exchange: Exchange, before: list[float], after: list[float]) -> dict[str, float]:
    try:
        first, second = read_answer(exchange, OUTPUT_TOKENS, None).arrivals
    except BadAnswer as error:
        raise BenchError(f"a request failed: {error}") from None
    handoffs, tail_seconds, moved = (b - a for a, b in zip(before, after, strict=True))
    if handoffs != 1:
        raise BenchError(
            f"the decode workers counted {handoffs:g} hand-offs during one request: the cluster "
            "must be idle and have a prefill worker, and --decode must name all decode workers"
        )
    return {
        "tail_ms": tail_seconds * 1000,
        "first_token_ms": first * 1000,
        "second_token_ms": second * 1000,
        "megabytes": moved / 1e6,
    }


def _counters(workers: list[Address], secret: Secret | None) -> list[float]:
    """`COUNTERS`, summed over the workers."""
    headers = {"Authorization": f"Bearer {secret.http_token}"} if secret else {}
    rows = []
    for worker in workers:
        try:
            response = httpx.get(f"http://{worker}/stats", headers=headers, trust_env=False)
        except httpx.TransportError as error:
            raise BenchError(f"cannot reach {worker} ({error}): check --decode") from None
        if response.status_code in (401, 403):
            raise BenchError(f"{worker} needs the cluster's secret: check --secret-file")
        if not response.is_success or not set(COUNTERS) <= set(stats := response.json()):
            raise BenchError(f"{worker} is not a decode worker: check --decode")
        rows.append([stats[name] for name in COUNTERS])
    return [sum(column) for column in zip(*rows, strict=True)]
