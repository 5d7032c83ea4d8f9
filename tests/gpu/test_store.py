"""The KV store behind workers on a GPU, whose host cache is pinned and shared with its client."""

import os
import time

import pytest

from tests.gpu.accuracy import measure
from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.store import Store, wait_for_store

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("name", "transport"), [("qwen3", "ipc"), ("qwen3.5", "tcp")])
def test_logprobs_match_transformers_on_workers_that_have_just_started(name, transport):
    flags = {"device": "cuda", "transport": transport, "kv_store_load": "always"}
    flags["kv_tokens"] = 32768  # A snapshot of a recurrent state is left out if the pool is full.
    store = Store(gb=2, launcher=["env"])  # Not a fork: it must find CUDA's libraries itself.
    with store, Cluster(tiny_model(name), kv_store=store.address, **flags) as fleet:
        wait_for_store(fleet.start().workers)
        prompts = [fleet.reference.random_prompt(500, seed) for seed in range(6)]
        outputs = fleet.client.complete_all(prompts, 140)
        wait_for_store(fleet.workers)
        for worker in fleet.workers:
            worker.kill()
        wait_for_store(fleet.start().workers)

        prompts = [prompt + output.tokens for prompt, output in zip(prompts, outputs, strict=True)]
        outputs = fleet.client.complete_all(prompts, 40, logprobs=0)

        measure(fleet.model, prompts, outputs).assert_within(1.5)
        assert min(output.cached for output in outputs) >= 576
        fleet.assert_clean()


@pytest.mark.skipif("STORE_MODEL" not in os.environ, reason="$STORE_MODEL names an 8B model")
def test_a_long_prefix_is_loaded_only_if_that_is_faster():
    """The pool and the host cache each hold one such prompt. The first load measures the store."""
    flags = {"device": "cuda", "load_format": "dummy", "kv_tokens": 34_000, "host_cache_gb": 7}
    with (
        Store(gb=32, transport="auto") as store,
        Cluster(os.environ["STORE_MODEL"], kv_store=store.address, **flags) as fleet,
    ):
        wait_for_store(fleet.start(prefill=0, prefill_wait=0).workers)
        seconds = []
        for first in 1, 2, 3, 1:
            began = time.monotonic()
            output = fleet.client.complete([first, *range(20, 20 + 32_768)], 1)
            seconds.append(time.monotonic() - began)
            wait_for_store(fleet.workers)

        computing, again, cost = (
            min(seconds[:3]),
            seconds[3],
            fleet.total("decode", "store_load_cost"),
        )
        print(f"{computing:.2f} s computed, {again:.2f} s with {output.cached} cached, {cost=:.2f}")
        assert again < 1.25 * computing
        if cost < 0.4:
            assert (output.cached, again < computing / 2) == (32_768, True)
        if cost > 1:
            assert output.cached < 16_384
