import uvloop

from tests.overload.run import CLOSED_LOOP, OUTPUT, run
from tests.support.cluster import Cluster
from tests.support.models import tiny_model


def test_ten_times_the_load_is_served_or_refused_in_flat_memory():
    with Cluster(tiny_model()).start(max_requests=CLOSED_LOOP) as cluster:
        figures = uvloop.run(run(cluster, times=10, windows=4, tokens=40 * OUTPUT))

    assert (figures["failed"], figures["incidents"]) == ({}, 0)
    _, full, *_, last = figures["overload"]
    assert last["refused_per_s"] > last["served_per_s"] > 0
    for name, early in full["rss_mib"].items():
        assert last["rss_mib"][name] - early <= 16, f"{name} grows"
