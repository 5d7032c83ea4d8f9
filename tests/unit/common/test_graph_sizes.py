"""The sizes of CUDA graphs."""

import json

import pytest

from baton.tools.costs.ranks import RankLoad
from baton.tools.costs.shape import read_shape
from common.graph_sizes import most_graph_tokens
from common.models.registry import read_served_spec
from common.settings import WorkerSettings
from tests.support.models import tiny_model


def spec_with(folder, name, **changes):
    config = json.loads((tiny_model(name) / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return read_served_spec(folder, WorkerSettings(str(folder)))


@pytest.mark.parametrize(
    ("name", "shared", "tokens"),
    [("qwen3-moe", {}, 6656), ("qwen3-next", {"shared_expert_intermediate_size": 4096}, 4608)],
)
def test_a_worker_and_the_planner_end_graphs_at_the_same_size(tmp_path, name, shared, tokens):
    sizes = {"hidden_size": 4096, "moe_intermediate_size": 2048, "num_experts_per_tok": 4}
    spec = spec_with(tmp_path, name, **sizes, **shared)
    assert most_graph_tokens(spec.chosen_expert_weights) == tokens
    assert RankLoad(read_shape(tmp_path)).graph_tokens == tokens


def test_llama_4s_shared_expert_counts(tmp_path):
    assert spec_with(tmp_path, "llama4").shared_experts == 1


def test_experts_that_are_stated_for_each_layer_count_as_the_largest(tmp_path):
    config = {"model_type": "hunyuan_v1_moe", "architectures": ["HunYuanMoEV1ForCausalLM"]}
    config |= {"num_hidden_layers": 2, "hidden_size": 256, "head_dim": 64, "num_experts": 4}
    config |= {"moe_topk": [1, 2], "moe_intermediate_size": [64, 32]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_served_spec(tmp_path, WorkerSettings(str(tmp_path)))
    assert spec.chosen_expert_weights == 2 * 3 * 256 * 64
