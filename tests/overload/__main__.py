"""Offers a prefill and a decode worker many times the requests that they can serve.

Prints throughput and memory for each window of time, and exits with 1 if a request ended other
than whole or with a 429, if a worker was given up, or if anything leaked.
"""

import argparse
import sys
from contextlib import redirect_stdout

import uvloop

from baton.tools.output import print_table
from baton.up.process import allow_many_sockets
from tests.overload.run import run
from tests.support.cluster import Cluster
from tests.support.models import tiny_model

RATES = "offered_per_s", "served_per_s", "refused_per_s", "tokens_per_s", "decode_cores"


def main():
    parser = argparse.ArgumentParser("python -m tests.overload", description=__doc__)
    for flag, default, meaning in [
        ("--times", 10, "the load, as a multiple of what the cluster serves"),
        ("--windows", 8, "windows of overload"),
        ("--seconds", 20, "the length of a window"),
    ]:
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} ({default})")
    options = parser.parse_args()
    allow_many_sockets()
    with redirect_stdout(sys.stderr), Cluster(tiny_model(), kv_tokens=16384).start() as cluster:
        figures = uvloop.run(run(cluster, options.times, options.windows, options.seconds))

    rows = {"capacity": figures["capacity"]} | dict(enumerate(figures["overload"], 1))
    print_table(
        f"Requests and decode's tokens a second, and memory in MiB; windows of {options.seconds} s",
        ["window", *(rate.removesuffix("_per_s") for rate in RATES), *rows["capacity"]["rss_mib"]],
        [[name, *map(row.get, RATES), *row["rss_mib"].values()] for name, row in rows.items()],
    )
    if figures["failed"] or figures["incidents"]:
        sys.exit(f"error: {figures['incidents']} incidents, and these failed: {figures['failed']}")


main()
