"""`baton up --kv-store-gb`."""

import signal

from baton.up.process import reserve_port
from common.runner.memory_limit import available_bytes
from tests.e2e.telemetry.test_status import status
from tests.e2e.up.test_up import up  # noqa: F401
from tests.support.cluster import assert_all_end, wait_until
from tests.support.models import tiny_model
from tests.support.reference import Reference


def test_it_starts_a_store_restarts_it_and_leaves_nothing_behind(up):  # noqa: F811
    cluster = up(kv_store_gb=0.1, colocated=True).wait_for("curl ").wait_for("using the KV store")

    (store,) = cluster.children("kv-store")
    store.kill()
    cluster.client.assert_right(Reference(tiny_model()).cases([5, 50], 8))
    cluster.wait_for("using the KV store", times=2)
    wait_until(lambda: cluster.workers()[0]["kv_store_up"], "the router to learn of it")
    assert "KV store: 1 of 1 workers reach it" in status(cluster.url).stdout

    everything = cluster.descendants()
    assert "mooncake_master" in [process.name() for process in everything]
    cluster.process.signal(signal.SIGTERM)
    assert cluster.process.exit_code(wait=30) == 0
    assert_all_end(everything)


def test_status_tells_of_a_store_that_does_not_answer(up):  # noqa: F811
    with reserve_port() as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        cluster = up(kv_store=address, colocated=True).wait_for("curl ")
        assert "KV store: 0 of 1 workers reach it" in status(cluster.url).stdout


def test_the_store_and_all_host_caches_must_fit_together(up):  # noqa: F811
    each = 0.4 * available_bytes() / 1e9
    cluster = up(kv_store_gb=each, host_cache_gb=each)

    assert cluster.process.exit_code(wait=60) == 1
    assert "lower --host-cache-gb or --kv-store-gb" in cluster.log[-1]
