"""What cannot work says why."""

import json
import shutil
from pathlib import Path

import openai
import pytest

from tests.support.cluster import START_SECONDS, Cluster, wait_until
from tests.support.models import tiny_model


def start_up_error(node):
    error = node.start().wait_for_error()
    assert not any("Traceback" in line for line in node.log)
    return error


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="there is an RDMA NIC")
def test_rdma_without_a_nic_is_an_error():
    with Cluster(tiny_model()) as cluster:
        error = start_up_error(cluster.add_prefill(transport="rdma"))

    assert "rdma" in error.lower()
    assert "--transport" in error


def test_an_unknown_architecture_is_refused(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))

    with Cluster(folder) as cluster:
        error = start_up_error(cluster.add_decode(model_impl="native"))

    assert "gemma" in error.lower()
    assert "qwen3" in error.lower(), "it should list what is supported"


@pytest.fixture(scope="module")
def mismatched():
    """One decode worker, and three routers that each give it a prefill worker that differs."""
    with Cluster(tiny_model(), dtype="float32", page_size=16) as cluster:
        decode = cluster.add_decode()
        for flags in ({"model": tiny_model(seed=1)}, {"dtype": "bfloat16"}, {"page_size": 32}):
            cluster.add_router([cluster.add_prefill(**flags), decode], worker_wait=1)
        for node in cluster.nodes:
            node.start()
        for worker in cluster.workers:
            worker.wait_ready()
        yield cluster


@pytest.mark.parametrize(
    ("index", "difference"),
    [(0, "checkpoint is"), (1, "dtype is bfloat16 and float32"), (2, "page_size is 32 and 16")],
)
def test_a_pair_that_differs_is_refused_by_name(mismatched, index, difference):
    router = mismatched.routers[index]
    wait_until(lambda: router.status("/health"), "the router", START_SECONDS)
    wait_until(lambda: difference in router.http.get("/ready").text, "/ready to say why not")

    with pytest.raises(openai.InternalServerError, match=difference):
        router.client.complete([30, 40, 50], 4)

    assert router.status("/ready") == 503
    assert mismatched.total("decode", "kv_bytes_received") == 0
