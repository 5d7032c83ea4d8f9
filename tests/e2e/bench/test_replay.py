"""Replaying traces."""

import itertools
import json
import operator

import pytest

from baton.tools.bench.prompts import IdPrompts, Prompts
from baton.tools.bench.replay import Replay, TracePrompts, plan_replays, select
from baton.tools.bench.runs import LoadTarget
from baton.tools.bench.settings import LoadSettings
from baton.tools.traces import TraceRequest

TRACE = [
    TraceRequest(0, 1100, 5, (0, 1, 2)),
    TraceRequest(0.5, 1536, 900, (0, 1, 3)),
    TraceRequest(1, 700, 2, (0, 4)),
    TraceRequest(1, 600, 3, (5, 1)),
    TraceRequest(2, 1100, 4, (0, 1, 2)),
]


class AfterStartToken(Prompts):
    def join(self, items):
        return [-1, *items]


def shared(one, other):
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


@pytest.fixture
def trace_file(tmp_path):
    path = tmp_path / "trace.jsonl"
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    rows = [(r.at * 1000, r.prompt_tokens, r.output_tokens, r.blocks) for r in TRACE]
    path.write_text("\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows))
    return path


@pytest.mark.parametrize("source", [IdPrompts(20), AfterStartToken(range(20), added=1)])
def test_prompts_share_exactly_what_their_ids_say(source):
    trace = [*TRACE, TraceRequest(2, 600, 1), TraceRequest(2, 600, 1)]
    prompts = TracePrompts(trace, source)
    made = [prompts.make(index) for index in range(len(trace))]
    assert [len(prompt) for prompt in made] == [request.prompt_tokens for request in trace]
    for (a, one), (b, other) in itertools.combinations(zip(trace, made, strict=True), 2):
        wanted = min(shared(a.blocks, b.blocks) * 512, len(one))
        assert shared(one, other) == max(wanted, source.added)
    assert prompts.shared_tokens == [0, 1024, 512, 0, 1100, 0, 0]
    assert shared(made[0], TracePrompts(trace, source).make(0)) == source.added


def test_requests_are_due_at_the_traces_times_over_the_speed():
    by_speed = plan_replays(TRACE, LoadSettings(speed="1,4"))
    assert [(w.speed, w.rate) for w in by_speed] == [(1, 2), (4, 8)]
    assert plan_replays(TRACE, LoadSettings(rate="2,8")) == by_speed
    run = Replay(LoadTarget(None, "m", IdPrompts(99), None, None), by_speed[1], TRACE)
    assert list(run.arrivals()) == [0, 0.125, 0.25, 0.25, 0.5]
    with pytest.raises(ValueError, match="arrive at once"):
        plan_replays(TRACE[:1], LoadSettings(rate="2"))


def test_requests_beyond_the_context_are_refused_skipped_or_clipped():
    assert select(TRACE, 2436, None).requests == TRACE
    with pytest.raises(ValueError, match=r"3 of 5 requests exceed .* --overlong"):
        select(TRACE, 1000, None)
    skipped = select(TRACE, 1000, "skip")
    assert (skipped.skipped, [r.at for r in skipped.requests]) == (3, [0, 0])
    clipped = select(TRACE, 1000, "clip")
    assert clipped.clipped == 3
    assert clipped.requests[:4] == [
        TraceRequest(0, 995, 5, (0, 1)),
        TraceRequest(0.5, 500, 500, (0,)),
        *TRACE[2:4],
    ]
    with pytest.raises(ValueError, match="give --max-model-len"):
        select(TRACE, None, "clip")


def test_a_trace_is_replayed_with_new_prompts_in_each_run(bench, server, trace_file):
    server.described, server.cached_tokens = {"max_model_len": 2000}, 100
    done, report = bench(
        *("--url", server.url, "--trace", trace_file, "--requests", 4, "--overlong", "skip"),
        *("--speed", "20,40", "--ttft-target-ms", 1e6, "--gap-target-ms", 1e6),
    )
    assert done.returncode == 0, done.stderr
    assert "1 skipped" in done.stdout and "WARNING" not in done.stdout
    assert (report["trace"]["skipped"], report["highest_good_rate"]) == (1, {"trace": 80})
    for sent in server.requests[3:6], server.requests[9:]:
        shapes = {(len(request["prompt"]), request["max_tokens"]) for request in sent}
        assert shapes == {(1100, 5), (700, 2), (600, 3)}
    pairs = itertools.combinations([request["prompt"] for request in server.requests], 2)
    assert [length for pair in pairs if (length := shared(*pair))] == [512, 512]
    figures = report["results"][0]["median"]
    assert (figures["cached_share"], figures["repeated_share"]) == (300 / 2400, 512 / 2400)


def test_a_bailian_trace_is_replayed_in_seconds_with_prefixes_of_16_tokens(bench, server, tmp_path):
    path, ids = tmp_path / "bailian.jsonl", ([0, 1, 2], [0, 1, 3], [0, 4, 2])
    rows = [
        {"chat_id": n, "turn": 1, "timestamp": n / 2, "input_length": 40, "output_length": 2}
        | {"hash_ids": blocks}
        for n, blocks in enumerate(ids)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    flags = ["--url", server.url, "--trace", path, "--max-model-len", 99]
    done, report = bench(*flags)
    assert (done.returncode, report["results"][0]["rate"]) == (0, 2), done.stderr
    first, *later = [request["prompt"] for request in server.requests[-3:]]
    assert sorted(shared(first, prompt) for prompt in later) == [16, 32]
    assert bench(*flags, "--trace-time-unit", "ms")[1]["results"][0]["rate"] == 2000


def test_no_rate_is_good_if_its_requests_miss_the_target(load, server, trace_file):
    report = load(server, trace=trace_file, speed="100", ttft_target_ms=0, max_model_len=4096)
    assert report["highest_good_rate"] == {"trace": None}
    with pytest.raises(ValueError, match="has only 5 requests"):
        load(server, trace=trace_file, requests=6)
