"""Embeddings and scores on the GPU, against the CPU's in float32."""

import numpy as np
import pytest

from tests.support.cluster import Cluster
from tests.support.pooling import (
    add_modules,
    load_runner,
    pooled,
    random_inputs,
    tiny_decoder,
    tiny_encoder,
)

pytestmark = pytest.mark.gpu

MODELS = {
    "bert": lambda folder: tiny_encoder(folder, "bert"),
    "mpnet": lambda folder: tiny_encoder(folder, "mpnet", labels=32),
    "modernbert": lambda folder: tiny_encoder(folder, "modernbert"),
    "last": lambda folder: add_modules(tiny_decoder(folder), "lasttoken"),
    "mean": lambda folder: add_modules(tiny_decoder(folder, "llama"), "mean_tokens"),
    "reward": lambda folder: tiny_decoder(folder, labels=32),
}


@pytest.mark.parametrize("name", MODELS)
def test_vectors_are_near_those_of_the_cpu(tmp_path, name):
    """The batch has more tokens than a graph holds, and the single input fewer."""
    folder, inputs = MODELS[name](tmp_path), random_inputs([1, 2, 7, 33, 64, *range(160, 191)])
    expected = pooled(load_runner(folder, kv_tokens=8192), inputs)
    flags = {"device": "cuda", "dtype": "float16", "max_model_len": 190, "kv_tokens": 16384}
    if name in ("last", "mean", "reward"):  # FlashInfer takes minutes to compile for float16.
        flags["attention_backend"] = "triton"
    with Cluster(folder, transport="ipc", **flags).start(prefill=1, decode=0) as cluster:
        for rows in slice(3, 4), slice(None), slice(None):
            reply = cluster.routers[0].http.post("/encode", json={"input_ids": inputs[rows]})
            ours = np.array([each["embedding"] for each in reply.raise_for_status().json()])
            errors = np.linalg.norm(ours - expected[rows], axis=1)
            assert (errors / np.linalg.norm(expected[rows], axis=1)).max() < 0.05
