"""The load generator as a process, against a server that is not Baton."""

import json
import statistics
from collections import Counter

import pytest

from baton.tools.bench.simulated import tiny_tokenizer


def test_named_workloads_send_their_shapes_as_text_that_never_repeats(bench, server, tmp_path):
    tiny_tokenizer().save(str(tmp_path / "tokenizer.json"))
    done, report = bench(
        "--url", server.url, "--workload", "single,handoff", "--runs", 3, "--tokenizer", tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr and "\r" not in done.stderr
    assert "median of 3 runs" in done.stdout

    shapes = [(len(r["prompt"].split()), r["max_tokens"]) for r in server.requests]
    assert shapes == [(128, 8)] + [(128, 256)] * 9 + [(8192, 4)] * 16
    assert len({r["prompt"].split()[0] for r in server.requests}) == len(server.requests)
    assert server.most_open == 1
    for request in server.requests:
        assert (request["model"], request["temperature"]) == ("other", 0)
        assert request["ignore_eos"] and request["stream_options"] == {"include_usage": True}

    single, handoff = report["results"]
    assert (single["name"], single["failed"], len(single["runs"])) == ("single", 0, 3)
    for run in handoff["runs"]:
        assert run["prompt_tokens_per_s"] * run["seconds"] == pytest.approx(5 * 8192)
        assert run["output_tokens_per_s"] * run["seconds"] == pytest.approx(5 * 4)
    assert single["median"]["seconds"] == statistics.median(r["seconds"] for r in single["runs"])


def test_long_mid_and_mixed_run_in_one_command(bench, server):
    flags = ["--workload", "long,mid", "--workload", "mixed", "--rate", 200]
    done, report = bench("--url", server.url, *flags)
    assert done.returncode == 0 and "counted" not in done.stderr, done.stderr
    shapes = [(len(r["prompt"]), r["max_tokens"]) for r in server.requests]
    measured = Counter(shape for shape in shapes if shape[1] > 8)
    mixed = {(512, 200): 84, (4096, 200): 30, (16_384, 200): 6}
    assert measured == {(32_768, 64): 2, (512, 256): 32} | mixed
    assert shapes[-120:] != sorted(shapes[-120:])
    assert {length for length, _ in shapes[-123:-120]} == {512, 4096, 16_384}  # The warm-up.

    assert [result["name"] for result in report["results"]] == ["long", "mid", "mixed"]
    assert {"good_fraction", "first_token_p90_ms", "gap_p99_ms"} <= {
        *report["results"][2]["median"]
    }
    assert "250 ms plus 1 s for each 16,384 prompt tokens, no pause over 50 ms" in done.stdout
    assert "TTFT p90" in done.stdout


def test_a_sweep_of_concurrency_is_plotted(bench, server, tmp_path):
    plot = tmp_path / "load.svg"
    done, report = bench(
        "--url", f"{server.url}/v1/", "--concurrency", "2,6", "--requests", 12, "--plot", plot
    )
    assert done.returncode == 0, done.stderr
    assert [result["concurrency"] for result in report["results"]] == [2, 6]
    assert 2 < server.most_open <= 6
    assert all(isinstance(token, int) for r in server.requests for token in r["prompt"])
    assert "Requests at once" in plot.read_text()


def test_an_open_loop_does_not_wait_for_answers_and_goodput_follows_the_target(bench, server):
    done, report = bench(
        "--url", server.url, "--rate", 2000, "--requests", 40, "--ttft-target-ms", 10
    )
    assert done.returncode == 0, done.stderr
    assert server.most_open > 4
    (result,) = report["results"]
    assert (result["rate"], result["concurrency"]) == (2000, None)
    assert result["median"]["first_token_p50_ms"] >= 50  # The server's own delay.
    assert result["median"]["goodput_per_s"] == 0 < result["median"]["requests_per_s"]


def test_failed_and_short_answers_are_counted(bench, server):
    server.fault = {5: "refuse", 6: "short", 7: "cut", 8: "hang"}.get
    done, report = bench("--url", server.url, "--timeout", 0.7)
    assert done.returncode == 1
    (result,) = report["results"]
    assert result["failed"] == 4
    assert result["median"]["requests_per_s"] * result["median"]["seconds"] == pytest.approx(12)
    for reason in ("HTTP 503", "63 tokens came instead of 64", "without usage", "no answer for"):
        assert reason in done.stderr


def test_a_workload_whose_warm_up_fails_is_skipped_and_the_next_runs(bench, server):
    server.fault = {1: "refuse"}.get
    done, report = bench("--url", server.url, "--workload", "handoff,single")
    assert done.returncode == 1
    assert [(r["failed"], len(r["runs"])) for r in report["results"]] == [(1, 0), (0, 1)]


def test_a_json_schema_goes_with_every_request(bench, server, tmp_path):
    schema, path = {"type": "array", "minItems": 1000}, tmp_path / "schema.json"
    path.write_text(json.dumps(schema))
    done, report = bench("--url", server.url, "--requests", 3, "--json-schema", path)
    assert (done.returncode, report["json_schema"]) == (0, str(path))
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    assert len(server.requests) > 3 and all(r["response_format"] == format for r in server.requests)
    path.write_text("[")
    done, _ = bench("--url", server.url, "--json-schema", path)
    assert done.returncode == 1 and "--json-schema" in done.stderr


def test_api_key(bench, server):
    server.api_key = "letmein"
    done, _ = bench("--url", server.url)
    assert done.returncode == 1 and "check --api-key" in done.stderr
    done, _ = bench("--url", server.url, "--api-key", "letmein", "--requests", 1)
    assert done.returncode == 0, done.stderr


def test_flags_before_a_command_are_not_ignored(bench):
    done, _ = bench("--runs", 2, "router")
    assert done.returncode == 2 and "after its name" in done.stderr


def test_a_wrong_path_in_the_url_is_suspected(load, server):
    server.url += "/chat"
    with pytest.raises(ValueError, match=r"names no model \(404.*check --url"):
        load(server)
