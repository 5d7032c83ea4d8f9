"""Logprobs, choices and text across a real hand-off."""

import pytest
import torch

from tests.support.choices import both_ways, chat, complete, counts
from tests.support.models import END_TOKEN

CLOSE = 2e-3


def assert_scores(logprobs, start, expected, tokens, alternatives):
    """The columns from `start` on, against the reference's distributions for `tokens`."""
    chosen = expected[range(len(tokens)), tokens].tolist()
    assert logprobs["token_logprobs"][start:] == pytest.approx(chosen, abs=CLOSE)
    top = torch.tensor([list(entry.values()) for entry in logprobs["top_logprobs"][start:]])
    assert torch.allclose(top, expected.topk(alternatives).values, atol=CLOSE)


@both_ways
def test_every_position_has_its_logprobs(api, stream):
    case = api.reference.case(40, 8)
    (choice,), _ = complete(api, stream, case.prompt, max_tokens=8, logprobs=5, ignore_eos=True)
    assert choice.ids == case.expected
    expected = api.reference.logprobs(case.prompt, case.expected)
    assert_scores(choice.logprobs, 0, expected, case.expected, 5)


@both_ways
def test_every_position_of_a_chat_has_its_logprobs(api, stream):
    messages = [{"role": "user", "content": "Hello"}]
    prompt = api.routers[0].http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    (tokens,) = api.reference.greedy([prompt], 8)
    answer = chat(api, stream, max_tokens=8, logprobs=True, top_logprobs=5, ignore_eos=True)
    entries = answer.choices[0].logprobs.content
    expected = api.reference.logprobs(prompt, tokens).topk(5).values
    found = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
    assert torch.allclose(found, expected, atol=CLOSE)
    assert [entry.logprob for entry in entries] == pytest.approx(expected[:, 0], abs=CLOSE)


@both_ways
@pytest.mark.parametrize("max_tokens", [0, 1, 8])
def test_echo_scores_the_prompt_the_first_time_and_again(api, stream, max_tokens):
    case = api.reference.case(50, 8, seed=("echo", stream, max_tokens))
    everything = case.prompt + case.expected[:max_tokens]
    expected = api.reference.logprobs(everything[:1], everything[1:])
    fields = {"max_tokens": max_tokens, "echo": True, "logprobs": 2, "ignore_eos": True}
    for n in (1, 2):
        choices, usage = complete(api, stream, case.prompt, n=n, **fields)
        assert counts(usage) == (50, n * max_tokens, 50 + n * max_tokens)
        for choice in choices:
            assert choice.text.startswith(api.reference.text(case.prompt))
            assert (choice.ids, choice.finish_reason) == (case.expected[:max_tokens], "length")
            assert choice.logprobs["token_logprobs"][0] is None
            assert_scores(choice.logprobs, 1, expected, everything[1:], 2)


@both_ways
@pytest.mark.parametrize(("lengths", "n"), [([70], 4), ([70, 33], 3)])
def test_choices_share_one_prefill_and_one_transfer(api, stream, lengths, n):
    def work(**fields):
        seed = "choices", stream, n, str(fields)
        prompts = [api.reference.random_prompt(length, seed) for length in lengths]
        counters = [("prefill", "prefill_tokens"), ("decode", "prefill_tokens")]
        counters += [("decode", "kv_bytes_received")]
        before = [api.total(*counter) for counter in counters]
        choices, usage = complete(api, stream, prompts, max_tokens=6, ignore_eos=True, **fields)
        api.wait_idle()
        return choices, usage, [api.total(*c) - b for c, b in zip(counters, before, strict=True)]

    *_, (_, _, bytes_for_one) = work()
    choices, usage, (prefilled, redone, moved) = work(n=n, temperature=100, seed=7)
    assert [(len(c.ids), c.finish_reason) for c in choices] == [(6, "length")] * n * len(lengths)
    assert counts(usage)[:2] == (sum(lengths), 6 * len(choices))
    assert (prefilled, moved) == (sum(lengths), bytes_for_one)
    assert redone <= len(choices)  # At most the prompt's last token, to sample a choice's first.
    for start in range(0, len(choices), n):
        assert len({choice.ids[0] for choice in choices[start : start + n]}) == n


@both_ways
def test_each_choice_continues_its_own_prompt(api, stream):
    cases = api.reference.cases([20, 47], 6, seed="order")
    prompts = [case.prompt for case in cases]
    choices, _ = complete(api, stream, prompts, n=3, max_tokens=6, ignore_eos=True)
    assert [choice.ids for choice in choices] == [case.expected for case in cases for _ in range(3)]


def test_a_seed_gives_the_same_choices_streamed_and_whole(api):
    fields = {"n": 4, "temperature": 5, "seed": 3, "max_tokens": 10}
    assert complete(api, True, "one", **fields) == complete(api, False, "one", **fields)


@both_ways
def test_no_part_of_a_stop_string_over_three_tokens_is_sent(api, stream):
    # Here ids that follow each other are the tokens "ee", "et", "ea" and "eo".
    first = api.routers[0].http.post("/tokenize", json={"prompt": "ee"}).json()["tokens"][0]
    fields = {"logits_processors": ["count_up"], "max_tokens": 4}
    (unstopped,), _ = complete(api, stream, [first - 1], **fields)
    assert (unstopped.text, unstopped.ids) == ("eeeteaeo", list(range(first, first + 4)))
    (choice,), usage = complete(api, stream, [first - 1], stop="eete", **fields)
    assert (choice.text, choice.finish_reason, usage.completion_tokens) == ("e", "stop", 3)


def test_rare_characters_arrive_whole_though_every_byte_is_a_token(api):
    text = "𠜎🫠 龘🧑‍🚀"
    (streamed,), _ = complete(api, True, "one", guided_choice=[text])
    (whole,), _ = complete(api, False, "one", guided_choice=[text])
    assert (streamed.text, len(streamed.ids)) == (text, len(text.encode()) + 1)
    assert streamed == whole


@both_ways
def test_min_tokens_puts_off_the_end_that_logit_bias_asks_for(api, stream):
    for least in (0, 5):
        fields = {"logit_bias": {END_TOKEN: 100}, "min_tokens": least}
        (choice,), _ = complete(api, stream, "one", **fields)
        assert (choice.ids.index(END_TOKEN), choice.finish_reason) == (least, "stop")


def test_a_processor_is_chosen_by_name_and_given_its_arguments(api):
    processors = [{"name": "count_up", "arguments": {"by": 3}}]
    (choice,), _ = complete(api, False, [100], max_tokens=3, logits_processors=processors)
    assert choice.ids == [103, 106, 109]


@both_ways
@pytest.mark.parametrize(
    "path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/generate"]
)
def test_every_generating_route_hands_off(api, path, stream):
    text = f"{path} {stream} " + "A long and new prompt. " * 20
    body = {
        "/v1/completions": {"prompt": text, "max_tokens": 16},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}], "max_tokens": 16},
        "/v1/responses": {"input": text, "max_output_tokens": 16},
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 16, "temperature": 0}},
    }[path] | ({} if path == "/generate" else {"temperature": 0})
    body["cache_salt"] = text[:40]  # Or the chat template's first page would be cached.
    received, own = (api.total("decode", name) for name in ("kv_bytes_received", "prefill_tokens"))
    response = api.routers[0].http.post(path, json=body | {"stream": stream})
    assert response.status_code == 200 and '"error":{' not in response.text
    assert api.total("decode", "kv_bytes_received") > received
    assert api.total("decode", "prefill_tokens") == own
