"""Workers of several ranks, as local processes: prefill in one pod, and decode across two."""

from contextlib import closing

import pytest

from tests.chaos import network
from tests.helm.pods import Release
from tests.helm.prometheus import running_prometheus
from tests.helm.test_pods import API_KEY, TOKENS, client_of, manifest_for
from tests.support.cluster import wait_until
from tests.support.models import tiny_model
from tests.support.reference import Reference

pytestmark = pytest.mark.skipif(
    not network.inside(), reason="`make test-chart` runs these, where namespaces are permitted"
)

SIZES = "--set=workers.tensorParallelSize=2,decode.hosts=2,decode.replicas=1"
EXPERTS = "--set=decode.expertParallelSize=2,decode.dataParallelAttention=true"


def test_the_ranks_serve_are_scraped_and_end_together(tmp_path_factory):
    model, secrets = tiny_model("qwen3-moe"), {"keys": {"api-key": API_KEY}}
    release = Release(manifest_for(model, SIZES, EXPERTS), tmp_path_factory.mktemp("etc"), secrets)

    def series(name, role):
        return prometheus.values(f'{name}{{job="baton-{role}"}}')

    with closing(release):
        release.start()
        with running_prometheus(release, tmp_path_factory.mktemp("prometheus")) as prometheus:
            cases = Reference(model).cases([20, 150, 300], TOKENS)
            for pod in release.pods:
                pod.wait_ready()
                assert pod.passes("livenessProbe")
            ready = "baton_router_workers_ready"
            wait_until(lambda: sorted(series(ready, "router")) == [1, 2], "the router to see them")

            client_of(release).assert_right(cases)

            moved = "baton_worker_kv_bytes_received_total"
            wait_until(lambda: sum(series(moved, "decode")) > 0, "KV bytes in the metrics")
            wait_until(lambda: len(series(moved, "decode")) == 2, "both decode ranks' metrics")
            wait_until(lambda: series("up", "prefill") + series("up", "decode") == [1] * 3, "all")

        # As when a node is drained that has only a worker's second pod.
        first, second = release.of("decode")
        second.terminate()
        assert (first.exit_code(), second.exit_code()) == (0, 0)
