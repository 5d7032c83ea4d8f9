"""An answer that the router must hold whole has a limit, and a stream of it has room."""

import httpx
import pytest

from router.api.answers import MAX_KEPT_LOGPROBS, MAX_KEPT_TOKENS, MAX_STREAMED_TOKENS
from tests.e2e.router.echo import ids
from tests.e2e.router.vocabularies import END
from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model

MESSAGES = [{"role": "user", "content": "one"}]
TOKENS = MAX_KEPT_LOGPROBS // 21 + 1
"""With 20 alternatives each, they are too many."""


@pytest.fixture(scope="module")
def roomy(module_rig):
    """Its model has a long context, and never ends an answer."""
    worker = module_rig.worker(max_model_len=1 << 18)
    worker.burst, worker.script = 500, ids(" two")
    return module_rig.router(worker, prefill_wait=0), worker


def post(router, path, body):
    return httpx.post(f"{router.url}{path}", json=body, timeout=120)


def assert_too_large(response, remedy="stream it"):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "answer_too_large"), error
    assert remedy in error["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "one", "logprobs": 20, "n": 4}),
        ("/v1/chat/completions", {"messages": MESSAGES, "logprobs": True, "top_logprobs": 20}),
        (
            "/v1/responses",
            {"input": "one", "top_logprobs": 20, "include": ["message.output_text.logprobs"]},
        ),
        (
            "/generate",
            {
                "text": "one",
                "sampling_params": {"max_new_tokens": None},
                "return_logprob": True,
                "top_logprobs_num": 20,
            },
        ),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_an_answer_ends_with_an_error_once_it_outgrows_the_limit(roomy, path, body):
    router, worker = roomy
    assert_too_large(post(router, path, body))
    wait_until(lambda: not worker.open, "the cancellation")


def test_an_answer_that_is_sure_to_be_too_large_is_refused_at_once(roomy):
    router, worker = roomy
    jobs, body = len(worker.jobs), {"prompt": "one", "n": 128, "ignore_eos": True}
    for fields in {"max_tokens": MAX_KEPT_TOKENS // 128 + 1}, {"max_tokens": 400, "logprobs": 20}:
        assert_too_large(post(router, "/v1/completions", body | fields))
    streamed = {"max_tokens": MAX_STREAMED_TOKENS // 128 + 1, "stream": True}
    assert_too_large(post(router, "/v1/completions", body | streamed), "fewer choices")
    assert len(worker.jobs) == jobs


def test_a_token_limit_that_is_not_reached_does_not_count(roomy, monkeypatch):
    router, worker = roomy
    monkeypatch.setattr(worker, "script", [*ids("one two"), END])
    answer = post(router, "/v1/completions", {"prompt": "one", "n": 128, "logprobs": 20}).json()
    assert [choice["text"] for choice in answer["choices"]] == ["one two"] * 128


def test_an_answer_that_the_pool_keeps_small_is_served():
    """The context alone would allow more logprobs than the limit."""
    with Cluster(tiny_model(), kv_tokens=64).start(prefill=0, prefill_wait=0) as cluster:
        body = {"prompt": [5], "n": 2, "logprobs": 20, "ignore_eos": True}
        response = post(cluster.routers[0], "/v1/completions", body)
    assert response.status_code == 200, response.text
    assert [choice["finish_reason"] for choice in response.json()["choices"]] == ["length"] * 2


def test_the_same_answer_can_be_streamed(rig):
    worker = rig.worker(max_model_len=1 << 18)
    worker.burst = 500
    router = rig.router(worker, prefill_wait=0, max_unread_bytes=1 << 30)
    body = {"prompt": "one", "logprobs": 20, "max_tokens": TOKENS, "stream": True}
    assert post(router, "/v1/completions", body).text.count('"token_logprobs"') == TOKENS
