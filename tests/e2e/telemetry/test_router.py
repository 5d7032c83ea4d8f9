"""Real routers before echo workers: several processes, and a collector that does not answer."""

import subprocess
import sys

import psutil
import pytest

from common.telemetry.traces import check_tracing, traces_url
from tests.support.cluster import environment, wait_until


def test_several_processes_add_up_and_one_that_dies_leaves_no_gauge_behind(rig, collector):
    worker = rig.worker()
    router = rig.router_of_two_processes(worker, otlp_endpoint=collector.url)
    worker.pause_at = 1
    streams = [router.client.stream([5], 3).read(1) for _ in range(24)]
    senders = [sender for sender, *_ in worker.open.values()]
    shares = {senders.count(sender) for sender in senders}
    for name in "queue_seconds_count", "prepare_seconds_count", "requests_open":
        assert router.metric(f"baton_router_{name}") == len(streams)
    assert router.metric("baton_router_workers_ready") == 1

    psutil.Process(router.process.pid).children()[0].kill()
    wait_until(lambda: any("shutting down" in line for line in router.log), "the other to drain")
    wait_until(lambda: router.metric("baton_router_requests_open") in shares, "its share alone")
    left = router.metric("baton_router_requests_open")
    assert router.metric("baton_router_queue_seconds_count") == len(streams)
    worker.pause_at = None
    router.wait_for_exit()
    wait_until(lambda: sum(s.name.startswith("POST") for s in collector.spans) == left, "spans")


def test_requests_and_the_exit_do_not_wait_for_a_collector(rig, collector):
    collector.answering.clear()
    router = rig.unstarted(rig.worker(), otlp_endpoint=collector.url)
    router.env |= {
        "OTEL_BSP_MAX_QUEUE_SIZE": "4",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
    }
    router.start().wait_ready().client.complete([5], 2)
    wait_until(lambda: collector.bodies, "an export to hang")
    headers = {"traceparent": "nonsense"}
    for _ in range(10):
        body = {"prompt": [5], "max_tokens": 2}
        assert router.http.post("/v1/completions", json=body, headers=headers).status_code == 200
    router.drain()
    assert router.wait_for_exit() == 0
    assert len(collector.bodies) == 1 and not collector.spans


def test_without_the_flag_the_sdk_is_not_imported_and_status_needs_no_torch():
    code = (
        "import sys, router.serve, baton.tools.status, common.worker.metrics\n"
        "from common.telemetry.traces import open_tracer\n"
        "assert open_tracer(None, 'any') is None\n"
        "assert not {'opentelemetry.sdk', 'torch'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0


def test_a_missing_sdk_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "common.telemetry.otlp", None)
    with pytest.raises(ValueError, match="needs the packages opentelemetry-sdk"):
        check_tracing("http://127.0.0.1:4318")


@pytest.mark.parametrize("ending", ["", "/", "/v1/traces"])
def test_the_endpoint_may_have_its_path(ending):
    assert traces_url(f"https://[::1]:4318{ending}") == "https://[::1]:4318/v1/traces"


@pytest.mark.parametrize(
    "endpoint",
    ["", "localhost:4318", "grpc://localhost", "http://localhost:x", "http://me:hush@localhost"],
)
def test_a_bad_endpoint_is_refused_without_being_repeated(endpoint):
    with pytest.raises(ValueError, match="--otlp-endpoint takes") as refusal:
        traces_url(endpoint)
    assert "hush" not in str(refusal.value)
