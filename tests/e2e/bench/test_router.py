"""Simulated workers, alone and behind real router processes."""

import httpx
import msgspec
import psutil
import pytest
import zmq
from typer.testing import CliRunner

from baton.cli import app
from baton.tools.bench.router import running_router
from baton.tools.bench.simulated import (
    STEPS_AHEAD,
    SharedCounters,
    SimulatedModel,
    numbered_prompt,
    simulated_workers,
    tiny_tokenizer,
)
from common.wire.messages import Generate, Job, Ping, Pong, Sampling, ToRouter
from tests.support import ROOT


def test_a_worker_without_a_step_time_stays_just_ahead_of_the_clients():
    shared, stream = SharedCounters(streams=400, step_seconds=0), 300
    with (
        simulated_workers(["decode"], SimulatedModel.of(tiny_tokenizer()), shared) as (worker,),
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        socket.rcvtimeo, socket.linger = 20_000, 0
        port = httpx.get(f"http://{worker.address}/info").json()["message_port"]
        socket.connect(f"tcp://127.0.0.1:{port}")

        def receive():
            return msgspec.msgpack.decode(socket.recv(), type=ToRouter)

        job = Job(7, numbered_prompt(stream), [], STEPS_AHEAD + 1, Sampling())
        socket.send(msgspec.msgpack.encode(Generate(job, None)))
        assert [receive().positions for _ in range(STEPS_AHEAD)] == [[0], [1]]
        assert not socket.poll(100)
        socket.send(msgspec.msgpack.encode(Ping([7])))
        assert isinstance(pong := receive(), Pong) and pong.attempts == [7]

        shared.tokens_received[stream] = 1
        last = receive()
        assert (last.positions, last.finished) == ([STEPS_AHEAD], {0: "length"})


def test_the_load_generator_against_a_real_router(bench, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model, shared = SimulatedModel.of(tokenizer), SharedCounters(streams=0, step_seconds=0.001)
    with (
        simulated_workers(["prefill", "decode"], model, shared) as workers,
        running_router(workers, processes=1) as (router, _),
    ):
        done, report = bench("--url", router, "--tokenizer", tmp_path, "--workload=handoff,prefill")
    assert done.returncode == 0, done.stderr
    assert report["model"] == "simulated"
    for result in report["results"]:
        figures = result["median"]
        for kind, shape in (("prompt", "input_tokens"), ("output", "output_tokens")):
            total = figures[f"{kind}_tokens_per_s"] * figures["seconds"]
            assert total == pytest.approx(result[shape] * result["requests"])


def test_the_router_benchmark_reports_and_leaves_no_process(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("BENCH_TEST", str(tmp_path))
    flags = ["--processes=2", "--streams=40", "--seconds=0.5", "--long-prompt-tokens=5000"]
    done, report = bench("router", *flags, "--clients=2", "--decode-workers=1")
    assert done.returncode == 0, done.stderr
    assert "simulated workers" in done.stdout
    (result,) = report["results"]
    assert result["processes"] == 2
    assert result["tokens_per_s"] > 0 and result["longest_gap_ms"] > 0
    assert result["tokens_per_event"] >= 1

    environments = {p: p.info["environ"] or {} for p in psutil.process_iter(["environ"])}
    ours = [p for p, found in environments.items() if found.get("BENCH_TEST") == str(tmp_path)]
    assert not psutil.wait_procs(ours, timeout=5)[1]


def test_the_router_is_not_shadowed_by_a_package_in_the_working_directory(monkeypatch, tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common" / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    model, shared = (
        SimulatedModel.of(tiny_tokenizer()),
        SharedCounters(streams=0, step_seconds=0.001),
    )
    with simulated_workers(["decode"], model, shared) as workers:
        monkeypatch.chdir(tmp_path)
        with running_router(workers, processes=1) as (router, _):
            assert httpx.get(f"http://{router}/ready").is_success


def test_the_routing_benchmark_prints_a_row_for_each_fleet():
    flags = ["--workers=4", "--workers=8", "--requests=100", "--pool-pages=64"]
    result = CliRunner().invoke(app, ["bench", "routing", *flags])
    assert result.exit_code == 0, result.output
    for row, workers in zip(result.stdout.splitlines()[-2:], (4, 8), strict=True):
        size, micros, cached, indexed, *_ = map(float, row.replace(",", "").split())
        assert (size, cached) == (workers, workers * 64)
        assert 0 < indexed <= cached and micros > 0


def test_the_router_benchmark_refuses_to_count_for_ever(bench):
    done, _ = bench("router", "--seconds=inf")
    assert done.returncode == 1 and "--seconds takes a finite number" in done.stderr
