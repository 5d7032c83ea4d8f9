"""What a router holds is bounded, and one client does not hold up the others."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from router.core.worker import MIN_WORKER_QUEUE
from tests.e2e.router import raw
from tests.e2e.router.echo import ids
from tests.support.cluster import wait_until

ENDLESS = 1 << 22


def assert_told_to_retry(router, error, words):
    with pytest.raises(error, match=words) as raised:
        router.client.complete([5] * 100, 2, stream=True)
    assert raised.value.response.headers["Retry-After"] == "1"


def test_requests_beyond_the_limit_get_a_429_until_there_is_room(rig):
    worker = rig.worker()
    router = rig.router(worker, max_requests=3)
    worker.pause_at = 1
    streams = [router.client.stream([5, 6], 4).read(1) for _ in range(3)]
    for _ in range(30):
        assert_told_to_retry(router, openai.RateLimitError, "--max-requests")
    assert (router.status("/health"), router.status("/ready"), len(worker.jobs)) == (200, 200, 3)
    worker.pause_at = None
    assert [stream.finish().tokens for stream in streams] == [[5, 6, 5, 6]] * 3
    assert len(router.client.complete_all([[5]] * 3, 2)) == 3


def test_open_bodies_share_a_budget(rig):
    worker = rig.worker()
    router = rig.router(worker, max_body_bytes=1000, max_open_bytes=1000)
    worker.pause_at = 1
    stream = router.client.stream([5] * 350, 2).read(1)
    assert_told_to_retry(router, openai.RateLimitError, "--max-open-bytes")
    worker.pause_at = None
    stream.finish()
    assert router.client.complete([5] * 350, 2).tokens == [5, 5]


def test_a_busy_workers_queue_is_bounded_and_the_rest_waits_in_the_router(rig):
    worker = rig.worker(max_running_requests=4)
    router = rig.router(worker)
    worker.pause_at = 0
    streams = [router.client.stream([5 + i], 2) for i in range(MIN_WORKER_QUEUE + 8)]
    wait_until(lambda: router.metric("baton_router_requests_queued") == 8, "the queue")
    assert len(worker.jobs) == MIN_WORKER_QUEUE
    worker.pause_at = None
    assert [s.finish().tokens for s in streams] == [[5 + i] * 2 for i in range(len(streams))]


def test_without_workers_a_request_gets_a_503_after_the_wait(rig):
    worker = rig.worker()
    router = rig.router(worker, worker_wait=0.2)
    worker.pause_at = 1
    stream = router.client.stream([5], 2).read(1)
    worker.close()
    with pytest.raises(openai.APIError, match=r"no worker .* within 0\.2 s"):
        stream.finish()
    assert_told_to_retry(router, openai.InternalServerError, "no decode worker is ready")
    assert (router.status("/health"), router.status("/ready")) == (200, 503)


@pytest.mark.parametrize(
    "flags",
    [{"max_unread_bytes": 10_000}, {"max_unread_bytes": 1 << 30, "client_timeout": 0.5}],
    ids=["too far behind", "for too long"],
)
def test_a_client_that_stops_reading_is_dropped(rig, flags):
    worker = rig.worker(max_model_len=ENDLESS)
    router = rig.router(worker, **flags)
    worker.pause_at = 10_000  # Some 15 MB of events, which is more than the kernel buffers.
    with raw.connect(router, receive_buffer=4096) as connection:
        connection.sendall(raw.request(prompt=[5], stream=True, logprobs=20, model="test-model"))
        wait_until(lambda: worker.jobs and not worker.open, "the cancellation")
    assert router.metric("baton_router_requests_total", status="499") == 1
    assert router.client.complete([5], 2).tokens == [5, 5]


def test_a_stream_behind_an_unread_answer_has_its_status_before_its_tokens(rig):
    worker = rig.worker(max_model_len=ENDLESS)
    router = rig.router(worker)
    worker.burst = 100
    large = raw.request(prompt=[5], max_tokens=8000, logprobs=20, n=5)
    with raw.connect(router, receive_buffer=4096) as connection:
        connection.sendall(large + raw.request(prompt="abc", max_tokens=3, stream=True))
        ended = "baton_router_requests_total"
        wait_until(lambda: router.metric(ended, status="200") == 1, "the first answer")
        assert router.client.complete([5], 2).tokens == [5, 5]
        assert len(worker.jobs) == 5 + 1  # The stream has not been sent to the worker.
        received = bytearray()
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += connection.recv(1 << 20)
    _, first, second = received.split(b"HTTP/1.1 200 OK")
    assert b"data: " not in first and second.count(b"data: ") == 3 + 1


@pytest.mark.parametrize("tokens", [30_000, 300_000])
def test_a_client_that_leaves_after_a_large_body_is_noticed(rig, tokens):
    worker = rig.worker(max_model_len=ENDLESS)
    router = rig.router(worker)
    worker.pause_at = 0
    with raw.connect(router) as connection:
        connection.sendall(raw.request(prompt=[5] * tokens, max_tokens=2))
        wait_until(lambda: worker.open, "the job")
    wait_until(lambda: not worker.open, "the cancellation")


def test_a_client_that_never_finishes_its_request_is_dropped_but_not_one_that_waits(rig):
    worker = rig.worker()
    router = rig.router(worker, client_timeout=0.5)
    worker.pause_at = 1
    waiting = router.client.stream([5], 2).read(1)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(raw.connect(router)) for _ in range(3)]
        connections[1].sendall(b"POST /v1/comp")
        connections[2].sendall(raw.head(100) + b"{")
        assert [connection.recv(1) for connection in connections] == [b""] * 3
    worker.pause_at = None
    assert waiting.finish().tokens == [5, 5]
    wait_until(lambda: router.metric("baton_router_requests_open") == 0, "no open request")


def test_other_streams_go_on_while_a_long_prompt_is_tokenized(rig):
    worker = rig.worker(max_model_len=ENDLESS)
    router = rig.router(worker)
    worker.pause_at = 1
    stream = router.client.stream([5], None).read(1)
    text, trips = " one two three four" * 50_000, 0
    with raw.connect(router) as connection, ThreadPoolExecutor() as pool:
        connection.sendall(raw.request(prompt=text, max_tokens=1))
        wait_until(lambda: router.metric("baton_router_requests_open") == 2, "the long prompt")
        wait_until(lambda: raw.is_all_read(connection), "the router to have read its body")
        response = pool.submit(raw.response, connection)
        while len(worker.jobs) < 2 and not response.done():
            worker.pause_at += 1
            stream.read(worker.pause_at)
            trips += 1
        assert response.result().status == 200
    assert worker.jobs[1].prompt[1:] == ids(" one two three four") * 50_000
    # Had the tokenizer held up the router, the first token would have come after the job.
    assert trips > 3
