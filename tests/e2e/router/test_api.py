"""What the OpenAI routes answer, and what they ask of the workers."""

import json
from pathlib import Path

import openai
import pytest

from common.wire.messages import Sampling
from tests.e2e.router import raw
from tests.e2e.router.echo import MAX_MODEL_LEN, TOKENIZER, ids
from tests.e2e.router.vocabularies import END, START, TURN, model_files, word_level
from tests.support.client import MODEL_NAME
from tests.support.cluster import wait_until

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
COUNT = ids("one two three four five six")


def chat(router, content="one two", model=MODEL_NAME, **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return router.client.openai.chat.completions.create(model=model, messages=messages, **fields)


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_the_models_are_listed(router):
    (card,) = router.client.openai.models.list()
    assert (card.id, card.object, card.max_model_len) == (MODEL_NAME, "model", MAX_MODEL_LEN)
    assert router.client.openai.models.retrieve(MODEL_NAME) == card
    with pytest.raises(openai.NotFoundError):
        router.client.openai.models.retrieve("some/other")


@both_ways
@pytest.mark.parametrize("prompt", ["one two", ["one two"], [START, *COUNT[:2]], [[0, *COUNT[:2]]]])
def test_a_prompt_is_text_or_ids(router, prompt, stream):
    output = router.client.complete(prompt, 5, stream)
    assert output.tokens == [START, *COUNT[:2], START, COUNT[0]]
    assert (output.text, output.finish_reason) == ("one twoone", "length")
    assert counts(output.usage) == (3, 5, 8)


def test_a_chat_goes_through_the_template_with_one_start_token(router, decode):
    parts = [{"type": "text", "text": "two"}, {"type": "text", "text": "three"}]
    messages = [{"role": "developer", "content": "one"}, {"role": "user", "content": parts}]
    prompt = ids("<s>system: one<|turn|>user: two\nthree<|turn|>assistant:")
    answer = chat(router, messages, max_completion_tokens=len(prompt))
    assert decode.jobs[-1].prompt == prompt
    (choice,) = answer.choices
    assert (answer.object, answer.model) == ("chat.completion", MODEL_NAME)
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == "system: oneuser: two\nthreeassistant:"
    assert counts(answer.usage) == (len(prompt), len(prompt), 2 * len(prompt))


def test_a_streamed_chat_equals_a_whole_one(router):
    fields = {"content": 'a "𠜎"\\\n🙂\0 é', "max_tokens": 40}
    whole = chat(router, **fields)
    *chunks, last = chat(router, **fields, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert fields["content"] in whole.choices[0].message.content
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * 39
    assert [choice.finish_reason for choice in choices] == [None] * 39 + ["length"]
    assert {(c.id, c.object, c.usage) for c in chunks} == {(last.id, "chat.completion.chunk", None)}
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_stream_is_server_sent_events_without_usage_unless_asked(router):
    body = {"prompt": COUNT, "max_tokens": 3, "stream": True}
    response = router.http.post("/v1/completions", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["one", " two", " three"]
    assert not any("usage" in chunk or "token_ids" in chunk["choices"][0] for chunk in chunks)
    assert (done, rest) == ("data: [DONE]", "")


def test_a_token_is_passed_on_before_the_next_exists(router, decode):
    decode.pause_at = 0
    stream = router.client.stream(COUNT, 3).read(1)  # From the prefill worker.
    decode.pause_at = 2
    assert stream.read(2).output.text == "one two"
    decode.pause_at = None
    assert stream.finish().text == "one two three"


@both_ways
def test_a_character_split_from_the_first_token_on_arrives_whole(router, stream):
    prompt = ids("𠜎🫠")
    assert len(prompt) > 4
    assert router.client.complete(prompt, len(prompt) + 1, stream).text == "𠜎🫠"


@both_ways
@pytest.mark.parametrize(
    ("stop", "text", "tokens", "reason"),
    [
        ("ne two thr", "o", 3, "stop"),
        ("one", "", 1, "stop"),
        (["five", "", " three"], "one two", 3, "stop"),
        ("six", "one two three four five ", 6, "stop"),
        ("two three five", "one two three four five six", 6, "length"),
        ("five six!", "one two three four five six", 6, "length"),
    ],
)
def test_stop_strings(router, stream, stop, text, tokens, reason):
    output = router.client.complete(COUNT, 6, stream, stop=stop)
    assert (output.text, output.finish_reason) == (text, reason)
    assert (output.tokens, output.usage.completion_tokens) == (COUNT[:tokens], tokens)


def test_a_stop_string_cancels_the_rest(router, decode):
    decode.pause_at = 4
    assert router.client.complete(COUNT, 100, stop="three").text == "one two "
    wait_until(lambda: not decode.open, "the cancellation")


@both_ways
def test_the_end_token_ends_unless_ignored(router, stream):
    def run(**fields):
        output = router.client.complete([*COUNT[:2], END, COUNT[2]], 4, stream, **fields)
        return output.text, output.finish_reason, output.usage.completion_tokens

    assert run(ignore_eos=False) == ("one two", "stop", 3)
    assert run(ignore_eos=False, stop="two!") == ("one two", "stop", 3)
    assert run(ignore_eos=True) == ("one two three", "length", 4)
    assert run(ignore_eos=True, stop_token_ids=[COUNT[0]]) == ("", "stop", 1)


def test_the_output_limit(router):
    assert len(router.client.complete(COUNT, 9, max_completion_tokens=2).tokens) == 2
    assert len(router.client.complete(COUNT, None, max_completion_tokens=7).tokens) == 7
    assert len(router.client.complete([9] * (MAX_MODEL_LEN - 20), None).tokens) == 20


def test_both_workers_get_the_sampling_settings(router, prefill, decode):
    router.client.complete(COUNT, 3, temperature=0.5, top_p=0.25, top_k=7, seed=11)
    assert decode.jobs[-1].sampling == Sampling(0.5, 0.25, 7, seed=11)
    wait_until(lambda: prefill.jobs[-1:] == decode.jobs[-1:], "the prefill worker's job")


def test_a_missing_seed_is_drawn_and_any_integer_is_a_seed(router, decode):
    for seed in (None, None, -1, -1, 2**64 - 2, 0):
        router.client.complete(COUNT, 2, seed=seed)
    seeds = [job.sampling.seed for job in decode.jobs[-6:]]
    assert len(set(seeds)) == 5 and seeds[2] == seeds[3] and seeds[5] == 0


@both_ways
@pytest.mark.parametrize("alternatives", [0, 2])
def test_a_completions_logprobs(router, stream, alternatives):
    answer = router.client.openai.completions.create(
        model=MODEL_NAME, prompt=COUNT, max_tokens=3, logprobs=alternatives, stream=stream
    )
    parts = [chunk.choices[0].logprobs for chunk in (answer if stream else [answer])]

    def joined(field):
        return [value for part in parts for value in getattr(part, field)]

    assert joined("tokens") == ["one", " two", " three"]
    assert joined("token_logprobs") == [-0.25, -0.5, -0.75]
    assert joined("text_offset") == [0, 3, 7]
    second = {" two": -0.5, TOKENIZER.decode([COUNT[1] + 1]): -1.5}
    assert joined("top_logprobs")[1] == (second if alternatives else {})


@both_ways
def test_a_chats_logprobs_carry_each_tokens_bytes(router, stream):
    text = "<s>user: 𠜎<|turn|>assistant:"
    count = 10 * len(ids(text))
    answer = chat(router, "𠜎", max_tokens=count, logprobs=True, top_logprobs=5, stream=stream)
    chunks = answer if stream else [answer]
    if stream:
        (opening,) = next(chunks).choices
        assert (opening.delta.to_dict(), opening.logprobs) == ({"role": "assistant"}, None)
    entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert bytes(byte for entry in entries for byte in entry.bytes) == 10 * text.encode()
    assert [entry.logprob for entry in entries] == [-(at + 1) / 4 for at in range(count)]
    for entry in entries:
        assert entry.top_logprobs[0].token == entry.token
        assert [entry.logprob - top.logprob for top in entry.top_logprobs] == [0, 1, 2, 3, 4]


def test_many_at_once_keep_to_their_own_tokens(router):
    prompts = [[10 + i, 200 - i, 77] for i in range(32)]
    outputs = router.client.complete_all(prompts, 12, stream=True)
    assert [output.tokens for output in outputs] == [prompt * 4 for prompt in prompts]


@both_ways
def test_a_client_that_leaves_is_cancelled_on_both_workers(router, prefill, decode, stream):
    prefill.pause_at = decode.pause_at = 0
    wait_until(lambda: not (prefill.open or decode.open), "idle workers")
    left = router.metric("baton_router_requests_total", status="499")
    with raw.connect(router) as connection:
        connection.sendall(raw.request(prompt=COUNT, stream=stream))
        wait_until(lambda: prefill.open and decode.open, "the jobs")
    wait_until(lambda: not (prefill.open or decode.open), "the cancellations")
    assert router.metric("baton_router_requests_total", status="499") == left + 1
    assert router.metric("baton_router_requests_open") == 0


@both_ways
def test_a_workers_rejection_reaches_the_client(router, decode, stream):
    decode.rejection = "it can never fit"
    with pytest.raises(openai.APIError, match="it can never fit") as raised:
        router.client.complete(COUNT, 3, stream)
    assert raised.value.code == "rejected"


def test_the_metrics_count_tokens(router):
    names = ["prompt_tokens_total", "output_tokens_total", "first_token_seconds_count"]
    before = [router.metric(f"baton_router_{name}") for name in names]
    router.client.complete(COUNT, 4)
    after = [router.metric(f"baton_router_{name}") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [6, 4, 1]


def test_the_models_generation_defaults_apply_unless_overridden(rig):
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "eos_token_id": [TURN]}
    worker = rig.worker(files=model_files(TOKENIZER, **defaults, repetition_penalty=1.1, min_p=0.2))
    router = rig.router(worker)
    (choice,) = chat(router, seed=1).choices
    assert (choice.message.content, choice.finish_reason) == ("user: one two", "stop")
    neutral = {"repetition_penalty": 1, "min_p": 0}
    chat(router, seed=1, temperature=0, top_p=1, extra_body={"top_k": -1, **neutral})
    assert [job.sampling for job in worker.jobs] == [
        Sampling(
            0.6, 0.9, 20, seed=1, stop_token_ids=(END, TURN), repetition_penalty=1.1, min_p=0.2
        ),
        Sampling(0, 1, 0, seed=1, stop_token_ids=(END, TURN)),
    ]


def test_the_tokens_that_a_model_suppresses_stay_so_unless_a_request_names_them(rig):
    worker = rig.worker(files=model_files(TOKENIZER, suppress_tokens=[7, 8, 10**6]))
    router = rig.router(worker)
    chat(router)
    chat(router, logit_bias={8: 0, 9: 1})
    biases = [dict(job.sampling.logit_bias) for job in worker.jobs]
    assert biases == [{7: -100, 8: -100}, {7: -100, 9: 1}]


def test_a_second_model_with_a_word_level_tokenizer_and_no_torch(rig):
    template = "{% for message in messages %}{{ message.content }} {% endfor %}w2"
    words = rig.worker(served_model_name="words", files=model_files(word_level(), template))
    router = rig.unstarted(rig.worker(), words)
    router.launcher = ["env"]  # A fresh interpreter, as a user starts it.
    router.start().wait_ready()
    wait_until(lambda: len(router.get("/v1/models")["data"]) == 2, "both models")
    chunks = chat(router, "w7 w499", "words", max_tokens=4, stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["w7", " w499", " w2", " w7"]
    assert router.client.complete(COUNT, 2).text == "one two"
    libraries = Path(f"/proc/{router.process.pid}/maps").read_text()
    assert "tokenizers" in libraries and "libtorch" not in libraries


@both_ways
@pytest.mark.parametrize(
    ("fields", "reason"),
    [({}, "length"), ({"stop": "three"}, "stop"), ({"stop_token_ids": [COUNT[2]]}, "stop")],
)
def test_several_tokens_in_one_message_give_the_same_answer(router, decode, stream, fields, reason):
    single = router.client.complete(COUNT, 23, stream, logprobs=1, **fields)
    assert single.finish_reason == reason and len(single.logprobs) == len(single.tokens)
    for decode.burst in 2, 5, 32:
        assert router.client.complete(COUNT, 23, stream, logprobs=1, **fields) == single
    assert not router.metric("baton_router_failovers_total")


def test_a_streams_events_keep_percent_signs(rig):
    router = rig.router(rig.worker(served_model_name="100%b"))
    chunks = list(
        router.client.openai.completions.create(
            model="100%b", prompt=ids("%s %b"), max_tokens=len(ids("%s %b")), stream=True
        )
    )
    assert {chunk.model for chunk in chunks} == {"100%b"}
    assert "".join(chunk.choices[0].text for chunk in chunks) == "%s %b"
