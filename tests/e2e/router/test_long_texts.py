"""Work on a text is bounded by what could fit the context, and ends when its client leaves."""

import json
import re
import select
from contextlib import ExitStack

import psutil
import pytest
from tokenizers import Tokenizer

from router.api.prompts import LANES
from router.text.encoder import MAX_THREAD_CHARACTERS
from tests.e2e.router import raw
from tests.support.cluster import wait_until
from tests.support.models import SMOLLM2
from tests.unit.router.text.published import hub_files, user

MB = 1_000_000
# Each message makes it look at every other one, as some published templates do.
QUADRATIC = (
    "{% for m in messages %}{% if m.name is defined %}{% for other in messages %}"
    "{% if other.name is not defined %}?{% endif %}{% endfor %}{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}{{ tone }}"
)


@pytest.fixture(scope="module")
def shared(module_rig):
    """In place of the usual router, one with SmolLM2's tokenizer under two contexts."""
    files = hub_files(SMOLLM2)
    settings = json.loads(files["tokenizer_config.json"]) | {"chat_template": QUADRATIC}
    files["tokenizer_config.json"] = json.dumps(settings).encode()
    workers = [
        module_rig.worker(files=files, vocab_size=49152, served_model_name=name, max_model_len=size)
        for name, size in [("short", 8192), ("long", 131072)]
    ]
    return module_rig.router(*workers), *workers


def cpu_seconds(router):
    times = psutil.Process(router.process.pid).cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def children(router):
    return psutil.Process(router.process.pid).children()


def send(router, path, **fields):
    connection, body = raw.connect(router), json.dumps(fields).encode()
    connection.sendall(raw.head(len(body)).replace(b"/v1/completions", path.encode()) + body)
    return connection


TEXTS = {
    "spaces": " " * 8 * MB,
    "one word": "a" * 8 * MB,
    "words": "one two " * MB,
    "CJK": "日本語" * 400_000,
    "spaces that are not ASCII": "\xa0" * MB,
    "control tokens": "<|im_end|>" * 800_000,
    "brackets": "<" * 8 * MB,
}


@pytest.mark.parametrize("kind", TEXTS)
def test_a_text_that_cannot_fit_is_refused_without_being_tokenized(router, kind):
    text = TEXTS[kind]
    bodies = [
        ("/v1/completions", {"prompt": text}),
        ("/v1/completions", {"prompt": [text[: len(text) // 20]] * 9 + [text[: len(text) // 2]]}),
        ("/v1/chat/completions", {"messages": [user(text)]}),
        ("/v1/responses", {"input": text}),
        ("/generate", {"text": text}),
        ("/tokenize", {"prompt": text * (1 + (len(text) == MB))}),
    ]
    for path, body in bodies:
        before = cpu_seconds(router)
        content = json.dumps(body | {"model": "short"}, ensure_ascii=False)
        error = router.http.post(path, content=content).json()["error"]
        assert re.search("context length|more than", error["message"]), path
        assert cpu_seconds(router) - before < 1.5, path  # All of 8 MB would take over 4 s.


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [user("a", name="b")] * 90_000}),
        ("/v1/responses", {"input": [user("a")] * 90_000}),
        (
            "/v1/chat/completions",
            {"messages": [user("a")], "chat_template_kwargs": {"tone": [1] * 2 * MB}},
        ),
        ("/tokenize", {"messages": [user(" " * 2 * MB)]}),
        ("/tokenize", {"prompt": [" " * 8000] * 1000}),
    ],
    ids=["messages", "items", "values", "spaces in a message", "prompts"],
)
def test_more_pieces_than_could_fit_are_refused(router, path, body):
    error = router.http.post(path, json=body | {"model": "short"}).json()["error"]
    assert "more than" in error["message"]


def test_ids_of_more_text_than_could_be_tokenized_are_refused(router):
    spaces = router.http.post("/tokenize", json={"prompt": " " * 999, "model": "short"}).json()
    body = {"tokens": spaces["tokens"][:1] * 200_000, "model": "short"}
    assert "characters" in router.http.post("/detokenize", json=body).json()["error"]["message"]


@pytest.mark.parametrize(
    "text",
    [
        "\n" + " " * 200_000 + "a",
        "one two, " * 30_000 + "-" * 70_000 + " 日本語" * 1000,
        "a" + " " * MAX_THREAD_CHARACTERS + "<|im_end|>b",
    ],
    ids=["spaces", "mixed", "in a process"],
)
def test_a_long_text_that_fits_has_exactly_the_tokenizers_tokens(router, decode, text):
    body = {"prompt": text, "max_tokens": 1, "model": "long"}
    router.http.post("/v1/completions", json=body, timeout=60).raise_for_status()
    tokenizer = Tokenizer.from_buffer(hub_files(SMOLLM2)["tokenizer.json"])
    assert decode.jobs[-1].prompt == tokenizer.encode_batch_fast([text])[0].ids
    assert not children(router)


@pytest.mark.parametrize("path", ["/tokenize", "/v1/completions"])
def test_tokenizing_holds_up_no_short_prompt_and_ends_when_its_client_leaves(router, path):
    before = cpu_seconds(router)
    with ExitStack() as stack:
        long = {"prompt": " " * 7 * MB, "model": "long"}  # It fits, and takes over 4 s.
        connections = [send(router, path, **long) for _ in range(max(LANES.values()) + 1)]
        for connection in connections:
            stack.enter_context(connection)
        wait_until(lambda: cpu_seconds(router) > before + 1, "the tokenizing to be under way")
        short = {"prompt": "one two " * 640, "max_tokens": 1, "model": "short"}
        router.http.post("/v1/completions", json=short).raise_for_status()
        assert select.select(connections, [], [], 0)[0] == []
        before = cpu_seconds(router)
    # A body of the same size needs one of their threads.
    assert router.http.post(path, json=long | {"model": "short"}).status_code == 400
    assert cpu_seconds(router) - before < 2


def test_the_process_that_tokenizes_a_text_ends_when_its_client_leaves(router):
    with send(router, "/tokenize", prompt=" " * 2 * MB, model="long"):
        (child,) = wait_until(lambda: children(router), "a process that tokenizes", 60)
        wait_until(lambda: child.memory_info().rss > 120 * MB, "it to have begun")
        child.suspend()
    wait_until(lambda: not children(router), "it to end")


def test_rendering_holds_up_no_other_chat_and_ends_when_its_client_leaves(router):
    endless, before = [user("a", name="b")] * 50_000, cpu_seconds(router)  # An hour's rendering.
    with send(router, "/v1/chat/completions", messages=endless, model="long"):
        wait_until(lambda: cpu_seconds(router) > before + 2, "the rendering to be under way", 60)
        short = {"messages": [user("one two " * 640)], "max_tokens": 1, "model": "short"}
        router.http.post("/v1/chat/completions", json=short).raise_for_status()
    wait_until(lambda: router.metric("baton_router_requests_open") == 0, "its end")


def test_a_client_that_leaves_after_a_large_body_ends_its_generation(router, decode):
    decode.pause_at = 1
    with send(router, "/v1/completions", prompt="one two " * 20_000, model="long"):
        wait_until(lambda: decode.open, "the job")
    wait_until(lambda: not decode.open, "the cancellation")


def test_a_killed_process_fails_only_its_own_request(router):
    with send(router, "/tokenize", prompt=" " * 2 * MB, model="long") as connection:
        (child,) = wait_until(lambda: children(router), "a process that tokenizes", 60)
        child.kill()
        assert raw.response(connection).status == 503
