"""The time to the second token on several servers, finely enough to see a difference of 1%.

    python scripts/compare_latency.py TOKENIZER URL URL...

The servers take turns, a request each, so that the card's clocks and temperature change for all
alike. The prompts are as long as those of `single` and `handoff`.
"""

import asyncio
import random
import statistics
import sys
from contextlib import AsyncExitStack

from baton.tools.bench.client import Client, Exchange, completion_request, read_answer
from baton.tools.bench.prompts import TextPrompts, load_tokenizer

ROUNDS = {128: 120, 8192: 40}
"""The number of measured requests for each prompt length."""
WARM_UP, OUTPUT_TOKENS = 3, 4


async def main(tokenizer_name: str, *urls: str) -> None:
    tokenizer = load_tokenizer(tokenizer_name)
    prompts = TextPrompts(tokenizer)

    async def timed(client: Client, length: int) -> list[float]:
        exchange = Exchange(completion_request(models[client], prompts.make(length), OUTPUT_TOKENS))
        await client.send(exchange)
        return [1000 * at for at in read_answer(exchange, OUTPUT_TOKENS, tokenizer).arrivals]

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Client(url, None, 60)) for url in urls]
        models = {client: await client.first_model() for client in clients}
        for length, rounds in ROUNDS.items():
            arrivals: dict[Client, list[list[float]]] = {client: [] for client in clients}
            for _ in range(WARM_UP + rounds):
                for client in random.sample(clients, len(clients)):
                    arrivals[client].append(await timed(client, length))
            for client, answers in arrivals.items():
                first, second, *_ = zip(*answers[WARM_UP:], strict=True)
                low, median, high = statistics.quantiles(second)
                print(
                    f"{length} tokens, {client.url}: first {statistics.median(first):.2f} ms, "
                    f"second {median:.2f} ms (quartiles {low:.2f} and {high:.2f})"
                )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
