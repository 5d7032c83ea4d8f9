"""Conversations, and hits that nobody meant, against a server that is not Baton."""

import itertools

import pytest

from baton.tools.bench.settings import TransferSettings
from baton.tools.bench.simulated import tiny_tokenizer
from baton.tools.bench.tail import run_tail_bench

SMALL = {"workload": ["conversation"], "input_tokens": 50, "turn_tokens": 5, "output_tokens": 3}
SMALL |= {"turns": 3, "requests": 1}
WARM_UP = 2


@pytest.fixture
def tokenizer(tmp_path):
    tiny_tokenizer().save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path)


def test_each_turn_resends_the_very_ids_of_all_before_it(load, server):
    server.returns_ids, server.cached_tokens = True, 4
    (result,) = load(server, **SMALL | {"requests": 2})["results"]
    prompts = [request["prompt"] for request in server.requests[WARM_UP:]]
    assert [len(prompt) for prompt in prompts] == [55, 63, 71] * 2
    assert prompts[0][0] != prompts[3][0]
    for before, after in itertools.pairwise(prompts[:3]):
        assert after[:-5] == [*before, *range(len(before), len(before) + 3)]
    figures = result["median"]
    assert figures["later_turn_cached_share"] == pytest.approx(8 / (63 + 71))
    assert figures["first_turn_second_token_p50_ms"] and figures["later_turn_second_token_p50_ms"]
    assert (figures["kv_megabytes"], result["unexpected_hits"]) == (None, 0)


@pytest.mark.parametrize("first", [" Z7", "Z7"])
def test_text_is_resent_word_for_word(load, server, tokenizer, first, capsys):
    server.pieces = lambda count: [first] + [" Z5"] * (count - 1)
    load(server, **SMALL, tokenizer=tokenizer)
    for before, after in itertools.pairwise(r["prompt"] for r in server.requests[WARM_UP:]):
        assert after.startswith(before + " Z7 Z5 Z5 ")
    assert not any("return_token_ids" in request for request in server.requests)
    assert "warning" not in capsys.readouterr().err


def test_text_that_comes_back_as_other_tokens_is_reported(load, server, tokenizer, capsys):
    server.pieces = lambda count: [" Z5 Z6"] * count
    load(server, **SMALL, tokenizer=tokenizer)
    assert "in 2 of 2 later turns" in capsys.readouterr().err


def test_a_server_that_returns_no_ids_needs_a_tokenizer(load, server, capsys):
    with pytest.raises(ValueError, match="failed"):
        load(server, **SMALL)
    assert "give --tokenizer" in capsys.readouterr().err and len(server.requests) == 1


def test_the_turns_after_a_failed_one_have_failed(load, server):
    server.returns_ids, server.fault = True, {WARM_UP + 2: "refuse"}.get
    with pytest.raises(ValueError, match="2 of the requests failed"):
        load(server, **SMALL)
    assert len(server.requests) == WARM_UP + 2


def test_a_conversation_that_would_outgrow_the_context_does_not_begin(load, server):
    server.described = {"max_model_len": 73}
    with pytest.raises(ValueError, match="grows to 74 tokens"):
        load(server, **SMALL)
    assert not server.requests


def test_hits_on_prompts_that_were_meant_to_be_new_are_reported(load, server, capsys):
    server.cached_tokens = 64
    (result,) = load(server, requests=3)["results"]
    assert (result["unexpected_hits"], result["median"]["cached_share"]) == (3, 64 / 256)
    assert "WARNING" in capsys.readouterr().out

    server.stats = lambda: {"handoffs": 0, "handoff_tail_seconds": 0, "kv_bytes_received": 0}
    with pytest.raises(ValueError, match="had cached 64 tokens"):
        run_tail_bench(TransferSettings(url=server.url, decode=server.url))
