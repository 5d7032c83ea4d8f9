"""Whole workers with `--transport rdma` on machines of their own, behind a router."""

import os
import re
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from baton.flags import to_arguments
from tests.rdma.prepare import cases
from tests.support.client import MODEL_NAME
from tests.support.cluster import Cluster, wait_until
from tests.support.forks import Forked
from tests.support.models import tiny_model
from tests.support.store import Store, wait_for_store

TOKEN_BYTES = 3072
FLAGS = {"transport": "rdma", "kv_tokens": 256, "max_model_len": 128, "chunk_tokens": 32}

pytestmark = pytest.mark.timeout(1800)


def _on(machine):
    return {"host": machine.host, "ib_device": machine.nic}


def _wait_for_line(node, text):
    """Polling a route would take much of the guest's one core."""
    wait_until(lambda: text in "".join(node.log) or not node.alive, repr(text), 300)
    assert node.alive, node.wait_for_error()


class Fleet(Cluster):
    """A prefill worker of one rank, and decode workers of one and of two that take turns."""

    def __init__(self, machines):
        super().__init__(tiny_model(), transfer_bands=3, **FLAGS)
        first, second, third = (machines.add() for _ in range(3))
        self.prefill, self.decode = self.add_prefill(**_on(first)), self.add_decode(**_on(second))
        meeting = {"dist_init_addr": f"{third.host}:8300"}
        self.two_ranks = self.add_hosts("decode", 2, tp_size=2, **meeting, **_on(third))
        self.machine = {self.prefill: first, self.decode: second}
        self.machine |= dict.fromkeys(self.two_ranks, third)
        self.router = self.add_router(local_prefill_tokens=0)

    def launch(self, *nodes):
        """All are forks of one process, since its imports take longer than everything else."""
        for node in nodes:
            network = self.machine[node].pid if node in self.machine else os.getpid()
            command = f"{node.role}-node" if node.role in ("prefill", "decode") else node.role
            flags = to_arguments({"port": node.port} | node.flags)
            line = ["tests.rdma.enter", str(network), command, *flags]
            node.process = Forked(line, node.env, node._on_line)
        wait_until(lambda: all(node.log or not node.alive for node in nodes), "the imports", 1200)
        self.wait_ready()

    def complete(self, prompt, max_tokens):
        body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": max_tokens}
        body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        url = f"{self.router.url}/v1/completions"
        answer = httpx.post(url, json=body, timeout=300, trust_env=False).raise_for_status()
        return answer.json()["choices"][0]["token_ids"]

    def assert_pulled_over_rdma(self, decode, seed):
        machine = self.machine[decode]
        for case in cases(seed):
            handoffs, received = decode.stats()["handoffs"], machine.rdma_bytes_received()

            assert self.complete(case.prompt, len(case.expected)) == case.expected

            assert decode.stats()["handoffs"] > handoffs
            assert machine.rdma_bytes_received() - received > len(case.prompt) * TOKEN_BYTES
        self.wait_idle(120)


@pytest.fixture(scope="module")
def fleet(machines):
    with Fleet(machines) as fleet:
        fleet.launch(fleet.prefill, fleet.decode, fleet.router)
        yield fleet


def test_prompts_in_chunks_and_layer_groups_give_transformers_tokens(fleet):
    fleet.assert_pulled_over_rdma(fleet.decode, seed=0)


def test_only_guarded_ports_are_open_to_other_machines(fleet):
    for worker in fleet.prefill, fleet.decode:
        info, machine = worker.get("/info"), fleet.machine[worker]
        guarded = {worker.port, info["message_port"], info["mooncake_port"]}

        assert machine.listening_ports() > guarded
        assert machine.open_ports() == guarded


def test_a_restarted_prefill_worker_is_read_again(fleet):
    fleet.prefill.kill()
    fleet.launch(fleet.prefill)

    fleet.assert_pulled_over_rdma(fleet.decode, seed=1)


def test_two_decode_ranks_each_take_their_heads_from_one_prefill_rank(fleet):
    fleet.decode.kill()
    fleet.launch(*fleet.two_ranks)

    fleet.assert_pulled_over_rdma(fleet.two_ranks[0], seed=2)


def test_a_prefix_comes_back_from_a_store_on_another_machine(fleet, machines):
    """For a single token the prefill worker answers alone, so its NIC carries no hand-off."""
    worker, case, there = fleet.prefill, cases(seed=0)[1], machines.add()
    here, store = fleet.machine[worker], Store(gb=0.02, transport="rdma", **_on(there))
    fleet.machine[store] = there
    worker.flags |= {"kv_store": store.address, "kv_store_load": "always"}
    worker.flags |= {"kv_tokens": 128, "host_cache_gb": 96 * TOKEN_BYTES / 1e9 + 1e-6}
    with closing(store):
        worker.kill()
        for node, line in (store, "ready on"), (worker, "using the KV store"):
            fleet.launch(node)
            _wait_for_line(node, line)
        # Registered pages are left out of a fork, and the master's arguments lie on the heap.
        maps = Path(f"/proc/{store.process.pid}/smaps").read_text()
        heap = re.findall(r"\[heap\].*?VmFlags:(.*?)\n", maps, re.DOTALL)
        assert heap and "dc" not in "".join(heap).split()
        wait_for_store([worker])
        for prompt in case.prompt, [1] * 120:  # The second displaces the first from both tiers.
            fleet.complete(prompt, 1)
            wait_for_store([worker])
        computed = worker.stats()["prefill_tokens"]
        over_rdma, over_tcp = here.rdma_bytes_received(), here.tcp_bytes_received()

        assert fleet.complete(case.prompt, 1) == case.expected[:1]

        over_tcp, stats = here.tcp_bytes_received() - over_tcp, worker.stats()
        assert (stats["store_loaded_tokens"], stats["prefill_tokens"] - computed) == (48, 2)
        assert here.rdma_bytes_received() - over_rdma > 48 * TOKEN_BYTES > over_tcp
