"""Penalties, grammars, processors, choices and prompt scores, through retraction and failover."""

import re
from collections import defaultdict

import openai
import pytest
import torch

from tests.support import processors
from tests.support.client import MODEL_NAME
from tests.support.fleet import Fleet
from tests.support.logits_processing import processed, shortfalls
from tests.support.models import END_TOKEN
from tests.support.reference import TIE
from tests.unit.common.sampling.test_sampling import SIGNIFICANCE, p_value

PAGE, POOL = 16, 1024
PENALTIES = [
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.6},
    {"presence_penalty": -1.5},
    {"frequency_penalty": 2},
    {"logit_bias": {"50": 6, "51": 5.5, "52": -100}, "frequency_penalty": 0.7},
    {"logit_bias": {"60": 4}, "repetition_penalty": 1.2, "presence_penalty": 0.5},
]


@pytest.fixture(scope="module")
def fleet():
    flags = {"page_size": PAGE, "chunk_tokens": 50, "logits_processor": processors.FLAGS}
    with Fleet(kv_tokens=POOL, **flags) as cluster:
        cluster.add_decode(reserved_decode_tokens=0, clip_max_new_tokens=1)
        yield cluster.start()


@pytest.fixture
def cluster(fleet):
    yield fleet
    fleet.wait_idle()


def create(cluster, prompt, max_tokens, stream=False, **fields):
    body = {"ignore_eos": True, "return_token_ids": True} | fields
    return cluster.client.openai.completions.create(
        model=MODEL_NAME, prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=body
    )


def choices_of(cluster, prompt, max_tokens, **fields):
    return [choice.token_ids for choice in create(cluster, prompt, max_tokens, **fields).choices]


def assert_greedy_under(cluster, prompt, tokens, fields, stops=()):
    assert shortfalls(cluster.reference.model, prompt, tokens, fields, stops).max() < TIE


def test_penalties_match_the_reference_in_one_batch_that_is_retracted(cluster):
    requests = [
        (cluster.reference.random_prompt(40, seed), fields)
        for seed, fields in enumerate([*PENALTIES, {}] * 2)
    ]
    before = cluster.total("decode", "retractions")

    def complete(request):
        return cluster.client.complete(request[0], 200, **request[1])

    outputs = list(cluster.together(len(requests), cluster.background.map, complete, requests))

    assert cluster.total("decode", "retractions") > before
    for (prompt, fields), output in zip(requests, outputs, strict=True):
        assert len(output.tokens) == 200
        assert_greedy_under(cluster, prompt, output.tokens, fields)
        unprocessed = shortfalls(cluster.reference.model, prompt, output.tokens, {})
        assert (unprocessed.max() > TIE) == bool(fields)


@pytest.mark.parametrize("least", [0, 1, 2, 7])
def test_min_tokens_holds_the_end_token_back(cluster, least):
    prompt = cluster.reference.random_prompt(20, 0)
    fields = {"logit_bias": {str(END_TOKEN): 100}, "min_tokens": least}
    output = cluster.client.complete(prompt, 20, ignore_eos=False, **fields)
    assert (output.tokens[least:], output.finish_reason) == ([END_TOKEN], "stop")
    assert_greedy_under(cluster, prompt, output.tokens, fields, [END_TOKEN])


def test_logprobs_stay_the_models_own_under_a_bias(cluster):
    prompt = cluster.reference.random_prompt(20, 1)
    output = cluster.client.complete(prompt, 4, logprobs=0, logit_bias={"77": 100})
    assert output.tokens == [77] * 4
    expected = cluster.reference.logprobs(prompt, output.tokens)[:, 77]
    assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_first_tokens_of_choices_follow_the_reference_distribution(cluster):
    prompt = cluster.reference.random_prompt(5, 2)
    fields = {"logit_bias": {"50": 3}, "repetition_penalty": 1.3}
    tokens = [
        choice[0]
        for seed in range(24)
        for choice in choices_of(cluster, prompt, 1, n=50, seed=seed, temperature=1.2, **fields)
    ]
    with torch.inference_mode():
        logits = cluster.reference.model(torch.tensor([prompt])).logits[0, -1]
    expected = (processed(logits, prompt, [], fields) / 1.2).double().softmax(0)
    assert p_value(torch.tensor(tokens), expected) > SIGNIFICANCE
    assert p_value(torch.tensor(tokens), (logits / 0.8).double().softmax(0)) < SIGNIFICANCE


@pytest.mark.parametrize("length", [1, PAGE - 1, PAGE, PAGE + 1, 120])
def test_choices_share_one_prefill_and_one_transfer_and_are_right(cluster, length):
    def counters():
        names = "prefill_tokens", "handoffs", "kv_bytes_received"
        return torch.tensor(
            [cluster.total("prefill", names[0]), *(cluster.total("decode", n) for n in names)]
        )

    case, start = cluster.reference.case(length, 20), counters()
    assert choices_of(cluster, case.prompt, 20, temperature=0) == [case.expected]
    between = counters()
    assert (
        choices_of(cluster, case.prompt, 20, temperature=0, n=5, cache_salt="new")
        == [case.expected] * 5
    )
    assert (counters() - between).tolist() == (between - start).tolist()
    assert (between - start).tolist()[:3] == [length, 0, 1]


def test_choices_with_a_grammar_are_the_same_when_retracted(cluster):
    prompt, pattern = cluster.reference.random_prompt(70, 3), r"([a-h]{2,5},){80}"
    fields = {"seed": 5, "temperature": 1, "regex": pattern, "presence_penalty": 0.5}
    before = cluster.total("decode", "retractions")
    calm = choices_of(cluster, prompt, 400, n=2, **fields)
    assert cluster.total("decode", "retractions") == before

    answer = create(cluster, prompt, 400, n=8, **fields)
    assert cluster.total("decode", "retractions") > before
    assert [choice.token_ids for choice in answer.choices[:2]] == calm
    assert len({choice.text for choice in answer.choices}) == 8
    assert all(re.fullmatch(pattern, choice.text) for choice in answer.choices)


@pytest.mark.parametrize(("length", "new"), [(1, 2), (2, 0), (50, 1), (51, 3), (170, 3)])
def test_prompt_logprobs_match_transformers_over_several_chunks(cluster, length, new):
    prompt = cluster.reference.random_prompt(length, 4)
    answer = create(cluster, prompt, new, echo=True, logprobs=3, temperature=0, n=2)
    for choice in answer.choices:
        tokens = prompt + (choice.token_ids[-new:] if new else [])
        truth = cluster.reference.logprobs(tokens[:1], tokens[1:])
        chosen = truth.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(chosen, abs=1e-3)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(truth.amax(1).tolist(), abs=1e-3)


def test_a_processor_is_chosen_by_name_and_sees_every_token(cluster):
    wanted = [{"name": "count_up", "arguments": {"by": 3}}]
    output = cluster.client.complete([30, 40], 6, logits_processors=wanted)
    assert output.tokens == [43, 46, 49, 52, 55, 58]


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("how", ["raise", "nan", "empty", "none", None])
def test_a_failing_processor_fails_only_its_request(cluster, tokens, how):
    case = cluster.reference.case(30, 60)
    bystander = cluster.client.stream(case.prompt, 60)
    arguments = {"tokens": tokens} | ({"how": how} if how else {})
    with pytest.raises(openai.BadRequestError, match="'break_after' failed"):
        create(
            cluster, [30], 9, logits_processors=[{"name": "break_after", "arguments": arguments}]
        )
    assert bystander.finish().tokens == case.expected
    assert all(worker.status("/health") == 200 for worker in cluster.workers)


def test_choices_with_a_grammar_and_penalties_survive_the_death_of_their_worker(cluster):
    prompt = cluster.reference.random_prompt(40, 5)
    fields = {"n": 3, "seed": 1, "temperature": 1, "regex": "[a-h ]{900}", **PENALTIES[-1]}
    expected, got = choices_of(cluster, prompt, 280, **fields), defaultdict(list)
    [decode], killed = cluster.decodes, False
    cluster.hold([decode], "hold_step", 150)
    for chunk in create(cluster, prompt, 280, stream=True, **fields):
        for choice in chunk.choices:
            got[choice.index] += choice.token_ids
        if len(got) == 3 and not killed:
            cluster.restart_once_held(decode)
            killed = True

    assert [got[index] for index in range(3)] == expected
    assert decode.stats()["generated_tokens"] > 0
