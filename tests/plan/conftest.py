import json

import pytest

from tests.plan.recorded import QWEN3_8B


@pytest.fixture
def model(tmp_path):
    """A folder with nothing but the configuration of Qwen3-8B."""
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": QWEN3_8B.layers,
        "hidden_size": QWEN3_8B.hidden_size,
        "intermediate_size": QWEN3_8B.intermediate_size,
        "num_attention_heads": QWEN3_8B.query_heads,
        "num_key_value_heads": QWEN3_8B.kv_heads,
        "vocab_size": QWEN3_8B.vocab_size,
        "max_position_embeddings": 40_960,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path
