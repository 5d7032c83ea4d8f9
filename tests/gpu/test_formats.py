"""Each quantized format through a hand-off on the GPU, in bfloat16."""

import pytest

from tests.gpu.accuracy import measure
from tests.support.cluster import Cluster
from tests.support.format_models import MODELS, ask

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_match_transformers_on_the_unpacked_weights(name, tmp_path):
    folder, meant, flags = MODELS[name](tmp_path)
    flags |= {"kv_tokens": 8192, "chunk_tokens": 1100, "max_running_requests": 16}
    with Cluster(
        folder, device="cuda", transport="ipc", dtype="bfloat16", **flags
    ).start() as cluster:
        prompts, outputs = ask(cluster, meant, longest=1200, count=24, max_tokens=40)
    errors = measure(meant, prompts, outputs, fp8=name == "modelopt")
    print(name, errors)
    errors.assert_within(1.5)
