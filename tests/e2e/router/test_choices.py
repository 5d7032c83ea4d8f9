"""Several choices, lists of prompts, echo, and what the sampling fields ask of the workers."""

import json

import openai
import pytest

from common.wire.messages import Processor, Sampling
from tests.e2e.router.echo import MAX_MODEL_LEN, ids
from tests.e2e.router.vocabularies import END
from tests.support.choices import both_ways, chat, complete, counts
from tests.support.client import MODEL_NAME
from tests.support.cluster import wait_until

COUNT = ids("one two three four five six")


@pytest.fixture(scope="module")
def shared(module_rig):
    workers = [module_rig.worker(r, logits_processors=("a", "b")) for r in ("prefill", "decode")]
    return module_rig.router(*workers), *workers


def test_the_workers_get_every_sampling_field(router, decode):
    fields = {"min_p": 0.1, "presence_penalty": -1, "frequency_penalty": 2, "min_tokens": 2}
    fields |= {"repetition_penalty": 1.5, "seed": 3}
    calls = ["a", {"name": "b", "arguments": {"x": [1]}}]
    complete(
        router, False, COUNT, max_tokens=3, logit_bias={7: -2}, logits_processors=calls, **fields
    )
    processors = Processor("a"), Processor("b", '{"x":[1]}')
    assert decode.jobs[-1].sampling == Sampling(
        **fields, logit_bias=((7, -2),), processors=processors, stop_token_ids=(END,)
    )


def test_a_processors_arguments_are_bounded(router):
    with pytest.raises(openai.BadRequestError, match="bytes of arguments"):
        chat(router, False, logits_processors=[{"name": "a", "arguments": {"x": "x" * 20_000}}])


@both_ways
def test_choices_are_numbered_prompt_by_prompt_and_end_on_their_own(router, decode, stream):
    prompts = ["one two", COUNT[2:], [COUNT[0], END]]
    choices, usage = complete(router, stream, prompts, n=2, max_tokens=3, stop=" four")
    expected = [("one two", "length"), (" three", "stop"), ("one", "stop")]
    assert [(c.text, c.finish_reason) for c in choices] == [e for e in expected for _ in range(2)]
    assert counts(usage) == (3 + 4 + 2, 2 * (3 + 2 + 2), 23)
    assert len({job.sampling.seed for job in decode.jobs[-6:]}) == 6


@both_ways
def test_a_chat_with_several_choices(router, stream):
    choices = chat(router, stream, "one two", n=3, max_tokens=len(ids("<s>user: one two"))).choices
    assert [(c.index, c.message.role, c.message.content) for c in choices] == [
        (index, "assistant", "user: one two") for index in range(3)
    ]


@both_ways
def test_each_choice_of_a_chat_has_each_logprob_once(router, stream):
    for choice in chat(router, stream, n=3, max_tokens=3, logprobs=True).choices:
        assert choice.message.role == "assistant"
        assert [entry.logprob for entry in choice.logprobs.content] == [-0.25, -0.5, -0.75]


@both_ways
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_character_that_a_prompt_of_ids_begins_is_finished(router, decode, stream, cut):
    rare = ids("𠜎")
    assert len(rare) == 4
    prompt, decode.script = [*COUNT[:2], *rare[:cut]], rare[cut:]
    for echo, text in [(True, "one two𠜎"), (False, "𠜎")]:
        choices, _ = complete(router, stream, prompt, max_tokens=4 - cut, n=2, echo=echo)
        assert [choice.text for choice in choices] == [text] * 2


@both_ways
def test_a_stop_string_does_not_count_before_min_tokens(router, stream):
    (choice,), _ = complete(router, stream, COUNT[:2], max_tokens=9, stop="two", min_tokens=2)
    assert choice.text == "one twoone "


@both_ways
def test_special_tokens_can_be_shown_and_left_out_of_the_prompt(router, stream):
    (shown,), _ = complete(router, stream, "one", max_tokens=2, skip_special_tokens=False)
    (bare,), _ = complete(router, stream, "one", max_tokens=2, add_special_tokens=False)
    assert (shown.text, bare.text) == ("<s>one", "oneone")


@both_ways
@pytest.mark.parametrize("prompt", ["one two", COUNT[:2]])
def test_echo_without_logprobs(router, decode, stream, prompt):
    fields = {"echo": True, "add_special_tokens": False}
    choices, _ = complete(router, stream, prompt, max_tokens=3, n=2, stop="two", **fields)
    assert [choice.text for choice in choices] == ["one twoone "] * 2
    assert not decode.jobs[-1].sampling.score_prompt


@both_ways
def test_echo_with_logprobs(router, stream):
    prompt = "one<|turn|> two"
    choices, _ = complete(
        router, stream, [prompt, prompt], max_tokens=2, n=2, echo=True, logprobs=1
    )
    assert len(choices) == 4
    for choice in choices:
        assert choice.text == f"{prompt}one"
        assert choice.logprobs["tokens"] == ["<s>", "one", "<|turn|>", " two", "<s>", "one"]
        assert choice.logprobs["token_logprobs"] == [None, -1, -2, -3, -0.25, -0.5]
        assert choice.logprobs["top_logprobs"][:2] == [None, {"one": -1}]
        assert choice.logprobs["text_offset"] == [0, 0, 3, 11, 15, 15]


@both_ways
@pytest.mark.parametrize("prompt", [COUNT[:1], COUNT, [END, *COUNT]])
def test_scoring_alone(router, stream, prompt):
    (choice,), usage = complete(router, stream, prompt, max_tokens=0, echo=True, logprobs=0)
    assert choice.logprobs["token_logprobs"] == [None, *range(-1, -len(prompt), -1)]
    assert (choice.ids, choice.finish_reason) == ([], "length")
    assert counts(usage) == (len(prompt), 0, len(prompt))


def test_an_echo_larger_than_a_client_may_leave_unread_is_streamed(rig):
    router = rig.router(rig.worker(), max_unread_bytes=10_000)
    fields = {"max_tokens": 3, "n": 16, "echo": True, "logprobs": 10}
    choices, _ = complete(router, True, [100] * 2000, **fields)
    assert [len(choice.logprobs["tokens"]) for choice in choices] == [2003] * 16


def test_usage_can_come_with_every_chunk(router):
    options = {"continuous_usage_stats": True}
    chunks = router.client.openai.completions.create(
        model=MODEL_NAME, prompt=COUNT, max_tokens=3, stream=True, stream_options=options
    )
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


def test_a_client_that_leaves_cancels_all_its_choices(router, decode):
    decode.pause_at = 1
    stream = router.client.stream([COUNT, COUNT], 5, n=3)
    wait_until(lambda: len(decode.open) == 6, "six sequences")
    stream.close()
    wait_until(lambda: not decode.open, "the cancellations")


def test_a_failure_after_the_first_tokens_is_one_error_event(rig):
    worker = rig.worker()
    router = rig.router(worker, worker_wait=0)
    worker.pause_at = 2
    body = {"prompt": COUNT, "n": 2, "stream": True}
    with router.http.stream("POST", "/v1/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        assert all("choices" in next(lines) for _ in range(4))
        worker.close()
        error, done = lines
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "unavailable"
    assert done == "data: [DONE]"


def test_a_fault_in_writing_one_answer_ends_only_that_one_with_an_error_event(rig):
    router = rig.unstarted(rig.worker())
    router.module = "tests.e2e.router.faulty"
    router.start().wait_ready()
    other = router.client.stream(COUNT[:2], 500)
    with pytest.raises(openai.APIError, match="failed to write the answer"):
        router.client.complete(COUNT, 6, stream=True)
    assert other.finish().tokens == COUNT[:2] * 250
    assert router.metric("baton_router_requests_total", status="500") == 1


def test_each_choice_counts_against_the_routers_limit(rig):
    worker = rig.worker()
    router = rig.router(worker, max_requests=6)
    with pytest.raises(openai.BadRequestError, match="the most is 6"):
        complete(router, False, COUNT, n=7)
    worker.pause_at = 0
    held = router.client.stream(COUNT, 2, n=4)
    with pytest.raises(openai.RateLimitError):
        complete(router, False, [COUNT] * 3)
    held.close()
    wait_until(lambda: router.metric("baton_router_requests_open") == 0, "the places to be free")
    worker.pause_at = None
    assert len(complete(router, False, [COUNT] * 3, n=2, max_tokens=1)[0]) == 6


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": [[5]] * 9, "n": 128}, "n", "1152 choices"),
        ({"prompt": [[5] * (MAX_MODEL_LEN - 1)] * 600}, "prompt", "send fewer"),
        ({"prompt": [5] * 2000, "n": 64, "echo": True, "logprobs": 20}, "echo", "numbers"),
        ({"prompt": [5], "n": 128, "guided_choice": ["a" * 300_000]}, "n", "bytes"),
    ],
)
def test_a_body_cannot_multiply_without_bound(router, decode, fields, param, words):
    jobs = len(decode.jobs)
    response = router.http.post("/v1/completions", json=fields | {"max_tokens": 1})
    error = response.json()["error"]
    assert (response.status_code, error["param"], len(decode.jobs)) == (400, param, jobs)
    assert words in error["message"]
