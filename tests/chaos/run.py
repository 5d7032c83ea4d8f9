"""One chaos run, from starting the cluster to the figures."""

import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from random import Random
from typing import get_args

from router.core.actions import ReplanCause
from tests.chaos.judge import shortfall
from tests.chaos.monkey import Monkey
from tests.chaos.network import Network
from tests.chaos.streams import ask, make_requests
from tests.support.cluster import Cluster
from tests.support.reference import TIE

FAILOVERS = "baton_router_failovers_total"
HALF_PRECISION_TOLERANCE = 0.5
MUST_BE_ZERO = ("failed", "wrong", "pages_leaked", "requests_leaked")


def run(options, model, flags):
    random, network = Random(options.seed), Network() if options.partition else None
    with Cluster(model, **flags) as cluster:
        for add in [cluster.add_prefill, cluster.add_decode] * 2:
            network.add(add) if network else add()
        _say("Starting the cluster")
        cluster.start()
        dtype = cluster.workers[0].get("/info")["compatibility"]["dtype"]
        lengths = options.longest_prompt, options.longest_output
        requests = make_requests(cluster.reference, options.distinct, *lengths, random)
        undisturbed = _ask_all(cluster, requests, options.at_once)
        monkey = Monkey(cluster, network, options.interval, Random(random.random()))
        answers, figures = _disturb(cluster, monkey, requests, options, random)

    if flags["device"] == "cuda":
        cluster.reference.model.cuda()
    tolerance = options.tolerance or (TIE if dtype == "float32" else HALF_PRECISION_TOLERANCE)
    _say("Judging the tokens")
    return {"dtype": dtype} | _judge(cluster.reference, undisturbed, answers, tolerance) | figures


def _ask_all(cluster, requests, at_once, deadline=math.inf):
    def ask_in_time(request):
        return ask(cluster.routers[0].address, request) if time.monotonic() < deadline else None

    with ThreadPoolExecutor(at_once) as clients:
        return list(filter(None, clients.map(ask_in_time, requests)))


def _disturb(cluster, monkey, requests, options, random):
    """In rounds, counting leaks after each: a later restart would wipe out the evidence."""
    answers, began, pages, held = [], time.monotonic(), 0, 0
    page_size = cluster.workers[0].get("/info")["compatibility"]["page_size"]
    deadline, metric = began + options.seconds, cluster.routers[0].metric

    def missing():
        """The streams left to run. Until a fault has hit one, up to five times as many are run."""
        is_untouched = len(answers) >= options.streams and not metric(FAILOVERS)
        return options.streams * (5 if is_untouched else 1) - len(answers)

    while (count := missing()) > 0 and time.monotonic() < deadline:
        batch = random.choices(requests, k=min(options.round, count))
        ended = threading.Event()
        with ThreadPoolExecutor(1) as background:
            load = background.submit(_ask_all, cluster, batch, options.at_once, deadline)
            load.add_done_callback(lambda _, ended=ended: ended.set())
            monkey.harm_until(ended)
        answers += load.result()
        assert all(node.alive for node in cluster.nodes), "a process has ended by itself"
        with suppress(AssertionError):
            cluster.wait_idle()
        stats = [worker.stats() for worker in cluster.workers]
        pages += sum(figures["kv_tokens_used"] for figures in stats) // page_size
        held += sum(figures["requests_active"] for figures in stats)
        _say(f"{len(answers)} streams, {monkey.faults.total()} faults")

    seconds = time.monotonic() - began
    moved = {c: metric(FAILOVERS, cause=c) for c in get_args(ReplanCause)}
    return answers, {
        "pages_leaked": pages,
        "requests_leaked": held,
        "faults": dict(monkey.faults),
        "failovers": {cause: int(count) for cause, count in moved.items() if count},
        "slowest_notice_seconds": {kind: round(s, 2) for kind, s in sorted(monkey.noticed_after)},
        "seconds": round(seconds),
    }


def _judge(reference, undisturbed, answers, tolerance):
    """Undisturbed streams are judged too, and count among the failed and the wrong."""
    judge = cache(partial(shortfall, reference))
    expected = {answer.request: answer.tokens for answer in undisturbed}
    errors = [answer.error for answer in undisturbed + answers if answer.error]
    shortfalls = [judge(a.request, tuple(a.tokens)) for a in undisturbed + answers if not a.error]
    calm = [judge(a.request, tuple(a.tokens)) for a in undisturbed if not a.error]
    for error in set(errors):
        _say(f"failed: {error}")
    return {
        "streams": len(answers),
        "tokens": sum(len(answer.tokens) for answer in answers),
        "failed": len(errors),
        "wrong": sum(each > tolerance for each in shortfalls),
        "unlike_undisturbed": sum(answer.tokens != expected[answer.request] for answer in answers),
        "tolerance": tolerance,
        "worst_shortfall": max(shortfalls, default=None),
        "worst_shortfall_undisturbed": max(calm, default=None),
        "longest_pause_seconds": round(max(answer.longest_pause for answer in answers), 1),
    }


def _say(text):
    print(text, file=sys.stderr, flush=True)
