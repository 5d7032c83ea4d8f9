"""The hand-off between one prefill and one decode worker, at its edges and under load."""

import json
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from tests.support.cluster import wait_until
from tests.support.models import END_TOKEN

PAGE = 16
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@streamed_or_not
@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_short_outputs_of_prompts_around_a_page(pair, max_tokens, stream):
    for case in pair.reference.cases([1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE], max_tokens):
        [output] = pair.client.assert_right([case], stream=stream)

        assert output.text == pair.reference.text(case.expected)
        assert output.usage.prompt_tokens == len(case.prompt)
        assert output.usage.completion_tokens == max_tokens


def first_token_is_the_end_token(reference):
    prompts = [reference.random_prompt(4, seed) for seed in range(500)]
    return prompts[reference.greedy(prompts, 1).index([END_TOKEN])], {"ignore_eos": False}


def first_token_is_a_stop_token(reference):
    case = reference.case(20, 1)
    return case.prompt, {"stop_token_ids": case.expected}


def first_token_is_a_stop_string(reference):
    case = next(c for c in reference.cases([20] * 16, 1) if reference.text(c.expected).isalpha())
    return case.prompt, {"stop": reference.text(case.expected)}


@streamed_or_not
@pytest.mark.parametrize(
    "arrange",
    [first_token_is_the_end_token, first_token_is_a_stop_token, first_token_is_a_stop_string],
)
def test_a_first_token_that_stops(pair, arrange, stream):
    prompt, fields = arrange(pair.reference)

    output = pair.client.complete(prompt, 3000, stream, **fields)

    assert (output.text, output.finish_reason) == ("", "stop")
    pair.assert_clean()


def test_prefill_generates_one_token_when_only_max_completion_tokens_is_set(pair):
    before = pair.total("prefill", "generated_tokens")

    answer = pair.client.openai.chat.completions.create(
        model=pair.client.model,
        messages=[{"role": "user", "content": "Tell a long story."}],
        max_completion_tokens=500,
        extra_body={"ignore_eos": True},
    )

    assert answer.usage.completion_tokens == 500
    assert pair.total("prefill", "generated_tokens") - before <= 1


def test_50_at_once_with_tiny_and_multi_megabyte_caches(pair):
    lengths = [1000 + index if index % 5 == 0 else 1 + index for index in range(50)]
    before = pair.total("decode", "kv_bytes_received")

    pair.client.assert_right(pair.reference.cases(lengths, 8))

    assert pair.total("decode", "kv_bytes_received") - before > 10 * 3_000_000
    pair.assert_clean()


def test_thousands_of_short_requests_leak_nothing(pair):
    cases = pair.reference.cases([1 + index % 24 for index in range(100)], 2)
    processes = {node.name: psutil.Process(node.process.pid) for node in pair.nodes}

    def use_after(rounds):
        pair.client.assert_right(cases * rounds, at_once=16)
        pair.wait_idle()
        return {name: (p.num_fds(), p.memory_info().rss) for name, p in processes.items()}

    early, late = use_after(5), use_after(15)

    for name in processes:
        # The pools of connections, from the client and within Mooncake, may still be filling.
        assert late[name][0] - early[name][0] <= 16, f"{name} leaks descriptors"
        assert late[name][1] - early[name][1] <= 16 << 20, f"{name} leaks memory"


def test_a_client_that_leaves_while_decoding_frees_its_pages(pair):
    before = pair.total("decode", "generated_tokens")
    stream = pair.client.stream(pair.reference.random_prompt(40, seed=1), 4000).read(5)
    assert pair.total("decode", "kv_tokens_used") >= 40

    stream.close()

    pair.wait_idle()
    assert pair.total("decode", "generated_tokens") - before < 3999, "it ran to its end"
    pair.assert_clean()


def test_a_client_that_leaves_while_prefilling_frees_both_workers(pair):
    body = {"model": pair.client.model, "max_tokens": 90}
    body["prompt"] = pair.reference.random_prompt(4000, seed=1)
    before = pair.total("decode", "generated_tokens")
    pair.hold(pair.prefills, "hold_step", 2000)

    # The openai client cannot leave before the response has begun.
    with closing(HTTPConnection(pair.routers[0].address)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request(
            "POST", "/v1/completions", json.dumps(body | {"ignore_eos": True}), headers
        )
        wait_until(
            lambda: all(node.stats()["kv_tokens_used"] for node in pair.workers),
            "both workers to hold pages",
        )
    pair.wait_active("decode", 0)
    pair.let_go()

    pair.wait_idle()
    assert pair.total("decode", "generated_tokens") == before
    pair.assert_clean()
