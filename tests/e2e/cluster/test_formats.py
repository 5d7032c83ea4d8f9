"""Each quantized format gives the logprobs of transformers on its unpacked weights."""

import pytest
import torch

from tests.e2e.weight_update.trainer import post, upload
from tests.support.checkpoints import tensors_of
from tests.support.cluster import Cluster
from tests.support.format_models import MODELS, ask, awq_model
from tests.support.formats import FORMATS, write_pair
from tests.support.models import tiny_model
from tests.support.reference import Reference


def assert_right(cluster, meant):
    reference = Reference(meant)
    for prompt, output in zip(*ask(cluster, meant, 150, count=4, max_tokens=8), strict=True):
        expected = reference.logprobs(prompt, output.tokens)
        chosen = expected.gather(1, torch.tensor(output.tokens)[:, None])[:, 0]
        assert output.logprobs == pytest.approx(chosen.tolist(), abs=1e-3)
        assert output.logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-3)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "awq"])
def test_a_format_through_a_hand_off(name, tmp_path):
    folder, meant, flags = MODELS[name](tmp_path)
    with Cluster(folder, chunk_tokens=100, **flags).start() as cluster:
        assert_right(cluster, meant)


def test_awq_through_a_hand_off_and_live_updates(tmp_path):
    (old, old_meant, _), (new, new_meant, _) = (awq_model(tmp_path / f"{n}", n) for n in (0, 1))
    with Cluster(old, chunk_tokens=100).start() as cluster:
        assert_right(cluster, old_meant)
        router, path = cluster.routers[0], "/update_weights_from_disk"

        post(router, path, model_path=str(new))
        cluster.wait_ready()
        assert_right(cluster, new_meant)

        upload(router, tensors_of(old))
        other, _ = write_pair(tmp_path, tiny_model("qwen2"), FORMATS["gptq"])
        for folder, reason in (other, "another quantization_config"), (new_meant, "unquantized"):
            assert reason in post(router, path, 400, model_path=str(folder))["message"]
        cluster.wait_ready()
        assert_right(cluster, old_meant)
