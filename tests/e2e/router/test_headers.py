"""Request ids and CORS."""

import pytest

from tests.support.client import MODEL_NAME

PAGE = "https://app.example"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization, content-type, x-stainless-os",
}
ALLOWED = "access-control-allow-origin"


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/completions", {"prompt": [5], "max_tokens": 2}),
        ("POST", "/v1/completions", {"prompt": [5], "max_tokens": 2, "stream": True}),
        ("POST", "/v1/completions", {}),
        ("GET", "/v1/models", None),
        ("GET", "/nowhere", None),
    ],
)
def test_every_answer_has_the_clients_id_or_a_new_one(router, method, path, body):
    def answered(**headers):
        return router.http.request(method, path, json=body, headers=headers).headers["x-request-id"]

    assert answered(**{"X-Request-Id": "trace 7/a"}) == "trace 7/a"
    assert answered() != answered()


@pytest.mark.parametrize("label", [b"a" * 257, "é".encode(), b"a\tb"])
def test_an_id_that_cannot_be_repeated_is_refused(router, label):
    response = router.http.get("/v1/models", headers={"X-Request-Id": label})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "X-Request-Id")


def test_two_live_requests_may_have_one_id(router, decode):
    decode.pause_at = 1
    streams = [
        router.client.openai.completions.create(
            model=MODEL_NAME,
            prompt=prompt,
            max_tokens=3,
            stream=True,
            extra_headers={"X-Request-Id": "same"},
        )
        for prompt in ("one two", "one five")
    ]
    decode.pause_at = None
    texts = ["".join(chunk.choices[0].text for chunk in stream) for stream in streams]
    assert texts == ["one two", "one five"]


def test_no_page_is_allowed_by_default(router):
    response = router.http.options("/v1/completions", headers=PREFLIGHT | {"Origin": PAGE})
    assert response.status_code == 405 and ALLOWED not in response.headers
    assert ALLOWED not in router.http.get("/v1/models", headers={"Origin": PAGE}).headers


def test_a_listed_origin_may_call_and_still_needs_the_key(rig):
    router = rig.router(rig.worker(), cors_origin=[PAGE], api_key="key")
    body = {"prompt": [5], "max_tokens": 2, "stream": True}

    def call(origin, **headers):
        return router.http.post("/v1/completions", json=body, headers={"Origin": origin} | headers)

    preflight = router.http.options("/v1/completions", headers=PREFLIGHT | {"Origin": PAGE})
    assert (preflight.status_code, preflight.headers[ALLOWED]) == (200, PAGE)
    answer, refusal = call(PAGE, Authorization="Bearer key"), call(PAGE)
    assert answer.text.endswith("[DONE]\n\n") and refusal.status_code == 401
    assert answer.headers[ALLOWED] == refusal.headers[ALLOWED] == PAGE
    assert "X-Request-Id" in answer.headers["access-control-expose-headers"]
    assert ALLOWED not in call("https://other.example", Authorization="Bearer key").headers


def test_an_origin_that_no_browser_would_send_is_refused(rig):
    router = rig.unstarted(rig.worker(), cors_origin=[f"{PAGE}/"]).start()
    assert "--cors-origin" in router.wait_for_error()
