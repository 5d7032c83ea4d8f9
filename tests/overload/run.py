"""One overload run: find what a cluster serves, then offer it a multiple of that."""

import asyncio
import time
from collections import Counter
from random import Random

import psutil

from baton.tools.bench.client import BadAnswer, Client, Exchange, completion_request, read_answer
from tests.support.client import MODEL_NAME

PROMPT, OUTPUT = 256, 64
WINDOW_TIMEOUT_SECONDS = 120
CLOSED_LOOP = 128
"""Clients enough to keep the workers busy while their capacity is measured."""


class Load:
    """Sends requests, and counts how they end."""

    def __init__(self, cluster, client, window_tokens):
        self._window_tokens = window_tokens
        self._cluster, self._client, self._random = cluster, client, Random(0)
        prompts = [cluster.reference.random_prompt(PROMPT, seed) for seed in range(100)]
        self._bodies = [completion_request(MODEL_NAME, prompt, OUTPUT) for prompt in prompts]
        self.counts, self.errors = Counter(), Counter()

    async def closed_loop(self, clients):
        async def in_turn():
            while True:
                await self._send()

        await asyncio.gather(*(in_turn() for _ in range(clients)))

    async def poisson(self, rate):
        async with asyncio.TaskGroup() as tasks:
            due = time.monotonic()
            while True:
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(self._send())
                due += self._random.expovariate(rate)

    async def watch(self, traffic, windows, seconds):
        """Figures for each window of `traffic`. After the last, all its clients leave."""
        task = asyncio.create_task(traffic)
        try:
            return [await self._window(seconds) for _ in range(windows)]
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _window(self, seconds):
        began, before = time.monotonic(), self.counts.copy()
        tokens, cpu = await self._generated(), self._decode_cpu_seconds()
        await asyncio.sleep(seconds)
        async with asyncio.timeout(WINDOW_TIMEOUT_SECONDS):
            while self._window_tokens and (
                await self._generated() - tokens < self._window_tokens
                or self.counts["served"] == before["served"]
            ):
                await asyncio.sleep(0.1)
        tokens, cpu = await self._generated() - tokens, self._decode_cpu_seconds() - cpu
        seconds, counts = time.monotonic() - began, self.counts - before
        return {
            **{f"{k}_per_s": counts[k] / seconds for k in ("offered", "served", "refused")},
            "tokens_per_s": tokens / seconds,
            "decode_cores": cpu / seconds,
            "rss_mib": {
                node.name: psutil.Process(node.process.pid).memory_info().rss >> 20
                for node in self._cluster.nodes
            },
        }

    def _decode_cpu_seconds(self):
        """Decode is the limit. If it gets much less than a core, the machine has other work."""
        times = psutil.Process(self._cluster.decodes[0].process.pid).cpu_times()
        return times.user + times.system

    async def _generated(self):
        return await asyncio.to_thread(self._cluster.total, "decode", "generated_tokens")

    async def _send(self):
        exchange = Exchange(self._random.choice(self._bodies))
        self.counts["offered"] += 1
        await self._client.send(exchange)
        if (exchange.error or "").startswith("HTTP 429"):
            self.counts["refused"] += 1
            return
        try:
            read_answer(exchange, OUTPUT, None)
            self.counts["served"] += 1
        except BadAnswer as error:
            self.errors[str(error)] += 1


async def run(cluster, times, windows, seconds=0, tokens=0):
    """The first window of each phase is that in which its queues fill.

    A window lasts `seconds`. With `tokens`, it lasts until so many have been generated and an
    answer has ended, however fast the machine is.
    """
    async with Client(cluster.routers[0].url, None, timeout=3600) as client:
        load = Load(cluster, client, tokens)
        _, capacity = await load.watch(load.closed_loop(CLOSED_LOOP), 2, seconds)
        await asyncio.to_thread(cluster.wait_idle)
        rate = times * capacity["tokens_per_s"] / OUTPUT
        overload = await load.watch(load.poisson(rate), windows, seconds)
    cluster.assert_clean()
    return {
        "capacity": capacity,
        "overload": overload,
        "failed": dict(load.errors),
        "incidents": int(cluster.routers[0].metric("baton_router_incidents_total")),
    }
