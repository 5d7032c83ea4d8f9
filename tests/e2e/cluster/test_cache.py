"""The caches of real workers, behind a real router."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster
from tests.support.fleet import Fleet
from tests.support.models import tiny_model

PAGE, TOKEN_BYTES = 16, 3072
COUNTERS = [
    ("prefill", "prefill_tokens"),
    ("decode", "prefill_tokens"),
    ("decode", "kv_bytes_received"),
]


def work_for(cluster, prompt, max_tokens, **fields):
    """The output, and the tokens computed on prefill, computed on decode, and moved."""
    before = [cluster.total(*counter) for counter in COUNTERS]
    output = cluster.client.complete(prompt, max_tokens, **fields)
    cluster.wait_idle()
    after = [cluster.total(*counter) for counter in COUNTERS]
    on_prefill, on_decode, moved = (a - b for a, b in zip(after, before, strict=True))
    return output, (on_prefill, on_decode, moved // TOKEN_BYTES)


def converse(cluster, topic, prefix, turns, **fields):
    """Each turn sends all that was said so far. Returns the prompts and the outputs' tokens."""
    prompt, said = cluster.reference.random_prompt(prefix, ("prefix", topic)), []
    for turn in range(turns):
        prompt = prompt + cluster.reference.random_prompt(21, (topic, turn))
        said.append((prompt, cluster.client.complete(prompt, 30, True, **fields).tokens))
        prompt = prompt + said[-1][1]
    return said


@pytest.fixture(scope="module")
def uncached():
    with Cluster(tiny_model(), prefix_cache=False).start() as cluster:
        yield cluster


@pytest.mark.parametrize("stream", [False, True])
def test_a_transfer_is_no_hit_and_a_repeated_prompt_is_not_handed_off(pair, stream):
    case = pair.reference.case(100, 8, seed=("repeated", stream))

    cold, cold_work = work_for(pair, case.prompt, 8, stream=stream)
    warm, warm_work = work_for(pair, case.prompt, 8, stream=stream)

    assert cold.tokens == warm.tokens == case.expected
    assert (cold.cached, cold_work) == (0, (100, 0, 112))
    assert (warm.cached, warm_work) == (96, (0, 4, 0))


def test_a_long_tail_goes_to_prefill_and_only_its_pages_move(pair):
    case = pair.reference.case(50 * PAGE, 8, seed="long tail")
    pair.client.complete(case.prompt[: 10 * PAGE], 2)

    output, work = work_for(pair, case.prompt, 8)

    assert (output.tokens, output.cached) == (case.expected, 10 * PAGE)
    assert work == (40 * PAGE, 0, 40 * PAGE)


def test_salts_and_a_flush_keep_a_prompt_from_its_pages(pair):
    prompt = pair.reference.random_prompt(70, "salted")

    def cached(salt):
        return pair.client.complete(prompt, 3, cache_salt=salt).cached

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 64]
    pair.wait_idle()
    pair.routers[0].http.post("/flush_cache").raise_for_status()
    assert [worker.stats()["kv_tokens_cached"] for worker in pair.workers] == [0, 0]
    assert cached("a") == 0


def test_echoed_logprobs_are_right_cold_and_cached(pair):
    case = pair.reference.case(50, 3, seed="echo")
    tokens = case.prompt + case.expected
    expected = pair.reference.logprobs(tokens[:1], tokens[1:])[range(52), tokens[1:]]
    for _ in range(2):
        output = pair.client.complete(case.prompt, 3, echo=True, logprobs=1)
        assert output.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
    assert pair.client.complete(case.prompt, 3).cached == 48


def test_choices_of_a_cached_prompt_are_the_same_and_count_it_once(pair):
    request = {
        "model": pair.client.model,
        "prompt": pair.reference.random_prompt(75, "choices"),
        "extra_body": {"return_token_ids": True, "ignore_eos": True},
    }
    cold, warm = (
        pair.client.openai.completions.create(**request, n=4, seed=1, temperature=1, max_tokens=30)
        for _ in range(2)
    )
    assert [c.token_ids for c in warm.choices] == [c.token_ids for c in cold.choices]
    assert warm.usage.prompt_tokens_details.cached_tokens == 64


def test_a_conversation_is_the_same_and_moves_a_fraction_of_the_bytes(pair, uncached):
    moved, said = [], []
    for cluster in pair, uncached:
        before = cluster.total("decode", "kv_bytes_received")
        said.append(converse(cluster, "bytes", prefix=1000, turns=10))
        moved.append(cluster.total("decode", "kv_bytes_received") - before)

    assert said[0] == said[1]
    assert moved[0] < 0.1 * moved[1]
    assert uncached.client.complete(said[1][0][0], 2).cached == 0


@pytest.mark.parametrize("host_cache_gb", [0, 0.02])
def test_tokens_are_the_same_under_eviction_retraction_and_failover(uncached, host_cache_gb):
    def talk(cluster):
        return [
            threads.submit(converse, cluster, n % 7, 100, 4, temperature=n % 2, seed=n)
            for n in range(10)
        ]

    tight = {"kv_tokens": 512, "chunk_tokens": 512, "host_cache_gb": host_cache_gb}
    with Fleet(**tight) as cluster, ThreadPoolExecutor(10) as threads:
        survivor, victim = (cluster.add_decode(reserved_decode_tokens=0) for _ in range(2))
        cluster.hold([victim], "hold_step", 185)  # Within the answer of a second turn.
        conversations = talk(cluster.start())
        cluster.wait_holding([victim])
        victim.kill()

        assert [c.result() for c in conversations] == [c.result() for c in talk(uncached)]
        assert cluster.routers[0].metric("baton_router_failovers_total")
        stats = survivor.stats()
        assert stats["retractions"] and stats["cache_hit_tokens"]
        assert bool(stats["host_hit_tokens"]) == bool(host_cache_gb)
        cluster.assert_clean()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"host_cache_gb": 1, "prefix_cache": False}, "leave out --no-prefix-cache"),
        ({"host_cache_gb": 1e6}, "the memory that is available"),
        ({"host_cache_gb": 1e-6}, "between one page"),
    ],
)
def test_a_host_cache_that_cannot_be_is_refused(flags, advice):
    with Cluster(tiny_model(), **flags) as cluster:
        assert advice in cluster.add_decode().start().wait_for_error()
