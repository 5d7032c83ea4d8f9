"""/tokenize and /detokenize."""

import pytest

from router.api.openai.tokenizing import MAX_TOKENS
from tests.e2e.router.echo import MAX_MODEL_LEN, VOCAB_SIZE, ids
from tests.e2e.router.vocabularies import START
from tests.support.choices import chat


def post(router, path, **body):
    return router.http.post(path, json=body).raise_for_status().json()


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_a_text_comes_back_from_its_tokens(router, prefix):
    text = "one 𠜎🫠<|turn|>"
    tokens = [START, *ids(text)]
    answer = post(router, f"{prefix}/tokenize", prompt=text)
    assert answer == {"tokens": tokens, "count": len(tokens), "max_model_len": MAX_MODEL_LEN}
    answer = post(router, f"{prefix}/detokenize", tokens=tokens)
    assert answer == {"text": "one 𠜎🫠", "prompt": "one 𠜎🫠"}
    answer = post(router, f"{prefix}/detokenize", tokens=tokens, skip_special_tokens=False)
    assert answer["text"] == f"<s>{text}"


def test_lists(router):
    answer = post(router, "/tokenize", prompt=["one two", ""], add_special_tokens=False)
    assert (answer["tokens"], answer["count"]) == ([ids("one two"), []], [2, 0])
    assert post(router, "/detokenize", tokens=answer["tokens"])["text"] == ["one two", ""]


def test_a_chats_tokens_are_those_that_the_workers_get(router, decode):
    messages = [{"role": "developer", "content": "one"}, {"role": "user", "content": "two"}]
    chat(router, False, messages, max_tokens=2)
    assert post(router, "/tokenize", messages=messages)["tokens"] == decode.jobs[-1].prompt


def test_a_text_longer_than_the_context_is_counted(router):
    assert post(router, "/tokenize", prompt=" two" * 5000)["count"] == 5001


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/tokenize", {"prompt": [" two" * (MAX_TOKENS // 2)] * 2}, 400, "prompt"),
        ("/tokenize", {"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        ("/tokenize", {"prompt": "a", "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, 400, "tokens"),
        ("/detokenize", {"tokens": [5, [5]]}, 400, "tokens"),
        ("/detokenize", {"tokens": [5] * (MAX_TOKENS + 1)}, 400, "tokens"),
    ],
)
def test_refusals(router, path, body, status, param):
    response = router.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
