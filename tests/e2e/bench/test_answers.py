import json

import pytest

from baton.tools.bench.client import BadAnswer, Exchange, TimedAnswer, read_answer
from baton.tools.bench.figures import is_good, summarize
from baton.tools.bench.settings import LoadSettings, choose_workloads, flag_targets
from baton.tools.bench.simulated import tiny_tokenizer


def event(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def text(piece):
    return event(choices=[{"text": piece}])


def exchange(reads, tokens):
    """`reads` maps the seconds since the request to the bytes that came then."""
    usage = event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": tokens})
    reads = reads | {99: usage + b"data: [DONE]\n\n"}
    return Exchange(b"", 100, 199, [100 + at for at in reads], list(reads.values()))


def test_empty_chunks_and_comments_are_not_tokens():
    reads = {1: text(""), 2: b": ping\n\n", 3: text("a"), 4: text(""), 5: text("b"), 9: text("")}
    answer = read_answer(exchange(reads, 2), 2, None)
    assert (answer.arrivals, answer.itls(), answer.prompt_tokens) == ([3, 5], [2], 7)


@pytest.mark.parametrize("tokenizer", [None, tiny_tokenizer()])
def test_tokens_of_one_chunk_share_its_wait(tokenizer):
    reads = {1: text(" Z11"), 7: text(" Z12 Z13 Z14"), 8: text(" Z15")}
    answer = read_answer(exchange(reads, 5), 5, tokenizer)
    assert answer.arrivals == [1, 7, 7, 7, 8]
    assert (answer.itls(), answer.longest_pause()) == ([2, 2, 2, 1], 6)


def test_the_tokenizer_tells_a_long_token_from_two_short_ones():
    reads = {1: text(" Z2 Z3"), 2: text(" Z4000"), 3: text(" Z4001")}
    assert read_answer(exchange(reads, 4), 4, tiny_tokenizer()).arrivals == [1, 1, 2, 3]


def test_an_event_arrives_with_its_last_byte_even_inside_a_character():
    whole = text("é").replace(b"\n", b"\r\n")
    cut = whole.index("é".encode()) + 1
    reads = {1: whole[:cut], 2: whole[cut:] + text("b"), 4: text("c")}
    answer = read_answer(exchange(reads, 3), 3, None)
    assert (answer.arrivals, answer.itls()) == ([2, 2, 4], [2])


def test_an_answer_without_any_text_is_timed_by_its_chunks():
    assert read_answer(exchange({1: text(""), 3: text("")}, 2), 2, None).arrivals == [1, 3]


@pytest.mark.parametrize(
    ("data", "reason"),
    [(event(error={"message": "worker died"}), "worker died"), (b"data: {\n\n", "no completion")],
)
def test_a_broken_stream_is_no_answer(data, reason):
    with pytest.raises(BadAnswer, match=reason):
        read_answer(exchange({1: text("a"), 2: data}, 1), 1, None)


@pytest.mark.parametrize(
    ("prompt_tokens", "arrivals", "good"),
    [
        (512, [0.28, 0.32], True),
        (512, [0.29, 0.32], False),
        (16_384, [1.24, 1.25], True),
        (16_384, [1.26, 1.27], False),
        (512, [0.1, 0.101, 0.102, 0.16], False),
        (512, [0.1, 0.16, 0.16, 0.16], False),
    ],
)
def test_mixed_allows_longer_prompts_more_time_and_nobody_a_pause(prompt_tokens, arrivals, good):
    (mixed,) = choose_workloads(LoadSettings(workload=["mixed"]))
    assert is_good(TimedAnswer(prompt_tokens, arrivals, arrivals[-1]), mixed.targets) == good


def test_goodput_needs_both_targets():
    good = TimedAnswer(10, [0.1, 0.11, 0.12], 0.12)
    late = TimedAnswer(10, [0.3, 0.31, 0.32], 0.32)
    slow = TimedAnswer(10, [0.1, 0.2, 0.3], 0.3)
    settings = LoadSettings(ttft_target_ms=200, gap_target_ms=20)
    figures = summarize([good, late, slow], sent=4, seconds=2, targets=flag_targets(settings))
    assert (figures["goodput_per_s"], figures["good_fraction"]) == (0.5, 0.25)
    assert (figures["prompt_tokens_per_s"], figures["output_tokens_per_s"]) == (15, 4.5)
    assert figures["first_token_p90_ms"] == pytest.approx(260)
    assert figures["second_token_p50_ms"] == pytest.approx(200)
    assert (figures["gap_p50_ms"], figures["gap_p99_ms"]) == pytest.approx((10, 100))
