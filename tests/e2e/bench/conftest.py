import asyncio
import json
import subprocess
import sys
import threading

import pytest
from aiohttp import web

from baton.tools.bench.load import run_load
from baton.tools.bench.settings import LoadSettings
from tests.support import ROOT


@pytest.fixture
def bench(tmp_path):
    """Runs `baton bench` as a user would, and returns the process and its JSON report."""

    def run(*flags):
        report = tmp_path / "report.json"
        command = [sys.executable, "-m", "baton", "bench", *map(str, flags), "--json", report]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
        assert "Traceback" not in done.stderr, done.stderr
        return done, json.loads(report.read_text()) if report.exists() else None

    return run


@pytest.fixture
def load(tmp_path):
    """Runs `baton bench` in this process, which is quicker, and returns its JSON report."""

    def run(server, **flags):
        report = tmp_path / "report.json"
        run_load(LoadSettings(url=server.url, json=report, **flags))
        return json.loads(report.read_text())

    return run


class Server:
    """Some other OpenAI-compatible server, which records what it is asked."""

    def __init__(self):
        self.url = None
        self.requests = []
        self.api_key = None
        self.fault = lambda number: None
        self.stats = dict
        self.described = {}
        """What /v1/models says besides the name."""
        self.cached_tokens = None
        self.returns_ids = False
        self.pieces = lambda count: [" Z5"] * count
        self.open = self.most_open = 0

    async def models(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "no key"}, status=401)
        return web.json_response({"data": [{"id": "other"} | self.described]})

    async def worker_stats(self, request):
        return web.json_response(self.stats())

    async def completions(self, request):
        body = await request.json()
        self.requests.append(body)
        fault = self.fault(len(self.requests))
        if fault == "refuse":
            return web.json_response({"error": "overloaded"}, status=503)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(1 if fault == "hang" else 0.05)
        self.open -= 1
        prompt, tokens = body["prompt"], body["max_tokens"] - (fault == "short")
        words = prompt.split() if isinstance(prompt, str) else prompt
        usage = {"prompt_tokens": len(words), "completion_tokens": tokens}
        if self.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        choices = [{"text": piece} for piece in self.pieces(tokens)]
        if self.returns_ids and body.get("return_token_ids"):
            choices = [c | {"token_ids": [len(words) + i]} for i, c in enumerate(choices)]
        events = [{"choices": [choice], "usage": None} for choice in choices]
        events += [] if fault == "cut" else [{"choices": [], "usage": usage}]
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")


@pytest.fixture
def server():
    server, app, loop = Server(), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/v1/models", server.models)
    app.router.add_get("/stats", server.worker_stats)
    app.router.add_post("/v1/completions", server.completions)
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
