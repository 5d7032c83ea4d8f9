"""Workers of 1, 2 and 4 ranks, for a model with 2 KV heads. The last tests end them."""

import re
import signal

import psutil
import pytest

from tests.support.cluster import assert_all_end, wait_until
from tests.support.fleet import OUTPUT, PROMPT, Fleet
from tests.support.logits_processing import shortfalls
from tests.support.reference import TIE

PAGE, POOL, TOKEN_BYTES = 16, 512, 3 << 10
PAIRS = [(1, 2), (2, 1), (2, 2), (2, 4)]
each_pair = pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: "{}:{}".format(*pair))


class Sizes(Fleet):
    """Prefill has both its ranks on one host, and the larger decode workers span two."""

    def __init__(self):
        super().__init__(kv_tokens=POOL, host_cache_gb=0.02, reserved_decode_tokens=0)
        self.prefill = {size: self.add_prefill(tp_size=size) for size in (1, 2)}
        self.spanning = {size: self.add_hosts("decode", 2, tp_size=size) for size in (2, 4)}
        self.decode = {1: self.add_decode()} | {n: hosts[0] for n, hosts in self.spanning.items()}
        self.router = {
            (p, d): self.add_router([self.prefill[p], self.decode[d]], local_prefill_tokens=0)
            for p, d in [*PAIRS, (1, 1)]
        }
        self.with_spare = self.add_router([self.prefill[1], self.decode[2], self.decode[1]])

    def processes_of(self, *nodes):
        roots = [psutil.Process(node.process.pid) for node in nodes]
        return roots + [child for root in roots for child in root.children(recursive=True)]


@pytest.fixture(scope="module")
def started():
    with Sizes() as cluster:
        yield cluster.start()


@pytest.fixture
def sizes(started):
    yield started
    for node in started.workers + started.hosts:
        node.switches.clear()
    started.wait_idle()


@each_pair
def test_prompts_in_chunks_and_layer_groups_are_right_and_pulled(sizes, pair):
    lengths, decode = [1, PAGE - 1, PAGE + 1, 150], sizes.decode[pair[1]]
    before = decode.stats()

    sizes.router[pair].client.assert_right(sizes.reference.cases(lengths, 8, seed=pair))

    moved = {name: decode.stats()[name] - before[name] for name in before if name != "role"}
    assert (moved["handoffs"], moved["prefill_tokens"]) == (len(lengths), 0)
    assert moved["kv_bytes_received"] == sum(-(-n // PAGE) for n in lengths) * PAGE * TOKEN_BYTES


@each_pair
def test_a_cached_prefix_is_used_on_both_sides(sizes, pair):
    case, client = sizes.reference.case(400, 4, seed=pair), sizes.router[pair].client
    client.complete(case.prompt[: 4 * PAGE + 1], 2)
    before = sizes.decode[pair[1]].stats()["kv_bytes_received"]

    [output] = client.assert_right([case])

    assert output.cached == 4 * PAGE
    pulled = sizes.decode[pair[1]].stats()["kv_bytes_received"] - before
    assert pulled == (400 - 4 * PAGE) * TOKEN_BYTES


@each_pair
def test_every_rank_goes_on_from_processed_and_sampled_tokens(sizes, pair):
    prompt, client = sizes.reference.random_prompt(40, 0), sizes.router[pair].client
    penalties = {"repetition_penalty": 0.6, "logit_bias": {"50": 6}, "frequency_penalty": 0.7}
    sampled = {"temperature": 1, "seed": 5, "top_k": 50}
    grammar = {"regex": "[a-f]{30}", "ignore_eos": False, "logprobs": 0}

    tokens = client.complete_anew(prompt, 8, **penalties).tokens
    assert shortfalls(sizes.reference.model, prompt, tokens, penalties).max() < TIE
    alone = sizes.router[1, 1].client.complete_anew(prompt, 8, **sampled).tokens
    assert client.complete_anew(prompt, 8, **sampled).tokens == alone
    bound = client.complete_anew(prompt, 8, **grammar)
    assert re.fullmatch("[a-f]+", bound.text)
    expected = sizes.reference.logprobs(prompt, bound.tokens)[range(8), bound.tokens]
    assert bound.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_all_ranks_restore_their_pages_from_host_memory(sizes):
    client, workers = sizes.router[2, 4].client, [sizes.prefill[2], sizes.decode[4]]
    case, filler = sizes.reference.cases([400, POOL - PAGE], 4, seed="host")
    client.complete(case.prompt[: 4 * PAGE + 1], 2)
    client.assert_right([filler])
    before = [worker.stats()["host_hit_tokens"] for worker in workers]

    client.assert_right([case])

    assert all(w.stats()["host_hit_tokens"] > n for w, n in zip(workers, before, strict=True))
    sizes.router[2, 4].http.post("/flush_cache").raise_for_status()
    assert client.assert_right([case])[0].cached == 0


def test_pages_stay_in_quarantine_while_another_rank_still_reads(sizes):
    first, other = sizes.spanning[2]
    other.switches.set("hold_read")
    prompt = sizes.reference.random_prompt(40, "held")
    connection = sizes.send_and_stay(prompt, 8)
    sizes.wait_holding([other])
    wait_until(lambda: first.switches.marked("reading"), "the first rank's read")

    connection.close()
    sizes.wait_active_on(first, 0)

    assert first.stats()["kv_tokens_used"] == 3 * PAGE
    other.switches.clear()
    sizes.wait_idle()
    sizes.router[1, 2].client.assert_right(sizes.reference.cases([40], 4, seed="after"))


def test_a_worker_of_several_ranks_switches_its_role(sizes):
    router, worker = sizes.with_spare, sizes.decode[2]

    def switch(address, action):
        assert router.http.post(f"/workers/{address}/{action}", timeout=70).status_code == 200

    switch(worker.address, "role/prefill")
    switch(sizes.prefill[1].address, "drain")
    before = worker.stats()["prefill_tokens"]
    router.client.assert_right(sizes.reference.cases([70], 4, seed="switched"))

    assert worker.stats()["prefill_tokens"] == before + 70
    switch(sizes.prefill[1].address, "resume")
    switch(worker.address, "role/decode")


def streams_held_halfway(sizes, router, decodes):
    cases = sizes.reference.cases([PROMPT] * 2, OUTPUT)
    sizes.hold(decodes, "hold_step", PROMPT + 4)
    complete = router.client.complete_anew
    streams = [sizes.background.submit(complete, case.prompt, OUTPUT, True) for case in cases]
    wait_until(lambda: len(sizes.wait_holding(decodes)) == len(decodes), "a stream on each")
    wait_until(lambda: sum(d.stats()["requests_active"] for d in decodes) == 2, "both streams")
    return lambda: [s.result().tokens for s in streams] == [case.expected for case in cases]


def test_sigterm_to_another_host_drains_the_worker(sizes):
    first, other = sizes.spanning[2]
    sizes.wait_ready()
    are_right = streams_held_halfway(sizes, sizes.router[1, 2], [first])

    other.drain()
    wait_until(lambda: first.status("/ready") == 503, "the first host to drain")
    sizes.let_go()

    assert are_right()
    assert [first.wait_for_exit(), other.wait_for_exit()] == [0, 0]


def test_a_killed_rank_ends_its_worker_and_no_stream_is_lost(sizes):
    first, other = sizes.spanning[2]
    sizes.start()
    are_right = streams_held_halfway(sizes, sizes.with_spare, [first, sizes.decode[1]])

    other.kill()

    assert "rank 1 has ended" in first.wait_for_error()
    sizes.let_go()
    assert are_right()
    assert sizes.with_spare.metric("baton_router_failovers_total")


def test_a_frozen_rank_ends_its_worker(sizes):
    _, child = ranks = sizes.processes_of(sizes.prefill[2])

    child.suspend()

    assert_all_end(ranks, seconds=30)
    assert "rank 1 has been silent" in sizes.prefill[2].wait_for_error()


def test_no_rank_outlives_a_first_one_that_is_killed(sizes):
    first, other = sizes.spanning[4]
    ranks = sizes.processes_of(first, other)
    assert len(ranks) == 4

    first.process.signal(signal.SIGKILL)

    assert_all_end(ranks)
    assert "rank 0 has ended" in other.wait_for_error()
