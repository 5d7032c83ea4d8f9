"""What the doctor and `baton up` ask of the driver, and the doctor's estimate of the pool."""

import json

import pytest

from baton.tools.doctor.cuda import smallest_gpu_bytes
from baton.tools.doctor.host import Host
from baton.up.placement import Machine
from common.runner.estimate import GIB, estimate_memory
from common.settings import WorkerSettings
from tests.support.cluster import Cluster
from tests.support.formats import copy_text_files
from tests.support.models import tiny_model
from tests.support.published_configs import CONFIGS

pytestmark = pytest.mark.gpu
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
SHAPES = {
    "dense": CONFIGS["Qwen/Qwen3-8B"],
    "experts": CONFIGS["Qwen/Qwen3-8B"]
    | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], **EXPERTS},
    "latent": CONFIGS["deepseek-ai/DeepSeek-V3"] | {"n_routed_experts": 32},
}


def test_the_driver_answers():
    gpus, lacking = Machine.detect("cuda").gpus, Host.this(60).probe("gpus_without_dma_buf")
    print("GPUs without dma-buf:", lacking)
    assert set(lacking) <= set(range(gpus))


@pytest.mark.parametrize("kind", SHAPES)
def test_a_workers_pool_is_at_least_the_estimate_and_not_much_more(tmp_path, kind):
    folder, flags = tmp_path / "model", {"memory_fraction": 0.2, "load_format": "dummy"}
    copy_text_files(tiny_model("qwen3"), folder, None)
    config = SHAPES[kind] | {"num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(config))
    [rank] = estimate_memory(WorkerSettings(str(folder), **flags), folder, on_gpu=True)
    expected = rank.pages_in(int(0.2 * smallest_gpu_bytes(Host.this(60))))

    with Cluster(folder, device="cuda", transport="ipc", kv_tokens=None, **flags) as cluster:
        tokens = cluster.add_decode().start().wait_ready().get("/info")["kv_tokens_total"]

    spare = (tokens // rank.footprint.page_size - expected) * rank.page_bytes / GIB
    print(f"the pool is {spare:.2f} GiB larger than estimated")
    assert 0 <= spare < 4
