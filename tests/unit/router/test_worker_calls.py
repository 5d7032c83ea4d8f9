"""What an operator is told when a call to a worker's HTTP route fails."""

import asyncio

import httpx
import pytest

from common.wire.address import Address
from router.cluster import discovery
from router.cluster.discovery import Edits
from router.text.model import TextOptions
from router.weight_update.leader import UpdateError, ask

WORKER = Address("127.0.0.1", 1)
FAILURES = [
    (httpx.Response(503, json={"detail": "starting"}), 502, "starting"),
    (httpx.Response(409, json={"detail": "it is busy"}), 409, "it is busy"),
    pytest.param(httpx.Response(400, json={"detail": "x" * 9999}), 400, "x" * 1000, id="long"),
    (httpx.Response(400, json=[]), 400, "it answered with status 400"),
    (httpx.Response(500, text="<html>"), 502, "it answered with status 500"),
    (httpx.ConnectError("refused"), 502, "it cannot be reached (ConnectError)"),
]


def client(outcome):
    def answer(request):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return httpx.AsyncClient(transport=httpx.MockTransport(answer))


@pytest.mark.parametrize(("outcome", "status", "reason"), FAILURES)
def test_commands_and_updates_give_the_workers_own_reason(monkeypatch, outcome, status, reason):
    monkeypatch.setattr(discovery, "worker_client", lambda secret: client(outcome))
    finder = discovery.Discovery([], None, None, TextOptions(), Edits(None))
    assert asyncio.run(finder.command(WORKER, "/drain")) == reason
    with pytest.raises(UpdateError) as refusal:
        asyncio.run(ask(client(outcome), str(WORKER), "/update/1/claim", b"", 1))
    assert (refusal.value.status, str(refusal.value)) == (status, reason)
