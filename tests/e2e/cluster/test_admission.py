"""Decode workers with too little room for all that clients ask."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from common.wire.messages import SILENCE_SECONDS
from tests.support.cluster import Cluster
from tests.support.fleet import Fleet
from tests.support.models import tiny_model

POOL, CLIP = 1024, 8


@pytest.fixture(scope="module")
def tight():
    flags = {"kv_tokens": POOL, "clip_max_new_tokens": CLIP, "reserved_decode_tokens": CLIP}
    with Fleet(chunk_tokens=512, **flags).start() as cluster:
        yield cluster


def test_requests_that_outgrow_their_estimates_are_retracted_and_stay_right(tight):
    cases, before = tight.reference.cases(range(20, 36), 200), tight.total("decode", "retractions")

    tight.together(len(cases), tight.client.assert_right, cases, stream=True)

    assert tight.total("decode", "retractions") > before
    tight.assert_clean()


def test_a_retracted_request_keeps_its_random_samples(tight):
    prompt, sampling = tight.reference.random_prompt(30, seed=0), {"temperature": 1, "seed": 5}
    undisturbed = tight.client.complete(prompt, 150, **sampling)
    before = tight.total("decode", "retractions")

    outputs = tight.together(16, tight.client.complete_all, [prompt] * 16, 150, **sampling)

    assert tight.total("decode", "retractions") > before
    assert [output.tokens for output in outputs] == [undisturbed.tokens] * 16


def test_a_huge_max_tokens_blocks_nobody_and_ends_only_at_the_pools_size(tight):
    huge, others = tight.reference.case(10, POOL - 10), tight.reference.cases([5, 20, 40], 4)
    before = tight.total("decode", "generated_tokens")

    tight.decodes[0].switches.set("slow_step", 0.05)
    stream = tight.client.stream(huge.prompt, 30_000).read(2)
    tight.client.assert_right(others)
    assert tight.total("decode", "generated_tokens") - before < len(huge.expected), "they waited"

    tight.let_go()
    output = stream.finish()
    assert (output.tokens, output.finish_reason) == (huge.expected, "length")
    tight.assert_clean()


@pytest.mark.parametrize("room", [1, 2, 20])
def test_an_idle_worker_runs_a_prompt_of_nearly_its_pool(tight, room):
    case = tight.reference.case(POOL - room, room)

    output = tight.client.complete(case.prompt, 500)

    assert (output.tokens, output.finish_reason) == (case.expected, "length")
    tight.wait_idle()


def test_a_prompt_that_can_never_fit_is_refused(tight):
    with pytest.raises(openai.BadRequestError, match="prompt"):
        tight.client.complete(tight.reference.random_prompt(POOL + 1, seed=0), 5)
    tight.assert_clean()


def test_queueing_may_outlast_every_timeout():
    flags = {"kv_tokens": 1 << 17, "transfer_timeout": 2, "step_timeout": SILENCE_SECONDS}
    with Cluster(tiny_model(), **flags) as cluster, ThreadPoolExecutor(32) as background:
        cases = cluster.reference.cases(range(10, 42), 12)
        cluster.add_decode(max_running_requests=4)
        client = cluster.start(worker_wait=2, prefill_wait=2, client_timeout=4).client
        running = [client.stream(case.prompt, 30_000).read(2) for case in cases[:4]]

        def begin_equally_long(case):
            """A shorter one would not have to queue."""
            with closing(client.stream(case.prompt, 30_000).read(12)) as stream:
                assert stream.output.tokens[:12] == case.expected

        queued = [background.submit(begin_equally_long, case) for case in cases]
        deadline = time.monotonic() + SILENCE_SECONDS + 2
        while time.monotonic() < deadline:
            for stream in running:
                stream.read(len(stream.output.tokens) + 1)
        for each in queued:
            assert not each.done(), each.exception() or "it ran although four others were running"
        for stream in running:
            stream.close()

        for each in queued:
            each.result()
        assert cluster.total("decode", "prefill_tokens") == 0, "a hand-off was given up"
        cluster.wait_idle()


def test_two_routers_share_pools_that_hold_about_one_long_prompt():
    flags = {"kv_tokens": 512, "chunk_tokens": 128}
    with Cluster(tiny_model(), **flags).start(prefill=2, decode=2, routers=2) as cluster:
        lengths = [480, 3, 250, 440, 17, 300, 64, 470] * 3
        loads = [cluster.reference.cases(lengths, 10, seed) for seed in range(2)]

        with ThreadPoolExecutor(2) as pool:
            clients = [router.client for router in cluster.routers]
            list(pool.map(lambda client, cases: client.assert_right(cases), clients, loads))

        assert all(node.stats()["prefill_tokens"] for node in cluster.prefills)
        assert all(node.stats()["kv_bytes_received"] for node in cluster.decodes)
        assert cluster.total("decode", "prefill_tokens") == 0
        cluster.assert_clean()
