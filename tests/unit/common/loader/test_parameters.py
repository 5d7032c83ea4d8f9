"""New weights are written in place, or refused before anything changes."""

import pytest
import torch

from common.loader.checkpoint import weight_files
from common.loader.weights import StoredWeights
from common.models.decoder import EMBEDDING, HEAD
from tests.support.checkpoints import (
    BLOCK_FP8,
    logprobs,
    quantize,
    save,
    start,
    start_ranks,
    tensors_of,
    together,
)
from tests.support.models import tiny_model
from tests.support.reference import Reference

PROMPT = list(range(30, 400, 9))
DOWN = "model.layers.2.mlp.experts.7.down_proj.weight"


def outputs(ranks):
    return together(logprobs, ranks, [PROMPT] * len(ranks))[0]


def update(ranks, weights, whole=True):
    for loaded in ranks:
        loaded.runner.model.parameters.check(weights, whole)
        loaded.runner.model.parameters.assign(weights)


@pytest.mark.parametrize(
    ("name", "split", "flags"),
    [
        ("qwen2", (2,), {}),
        ("gemma3", (1,), {}),
        ("mixtral", (2,), {"quantization": "fp8"}),
        ("qwen3-moe", (2,), {"quantization": "int4"}),
        ("deepseek-v3", (4, 2), {}),
        ("starcoder2", (1,), {}),
    ],
)
def test_an_updated_model_equals_one_loaded_anew(name, split, flags):
    ranks, new = start_ranks(tiny_model(name), *split, **flags), tiny_model(name, seed=1)
    before, table = outputs(ranks), ranks[0].runner.model.embedding.data_ptr()

    update(ranks, StoredWeights(weight_files(new)))

    assert torch.equal(outputs(ranks), outputs(start_ranks(new, *split, **flags)))
    assert not torch.allclose(outputs(ranks), before, atol=1)
    assert ranks[0].runner.model.embedding.data_ptr() == table
    assert all(
        r.runner.model.parameters.shapes == ranks[0].runner.model.parameters.shapes for r in ranks
    )


def test_a_state_dict_of_transformers_updates_a_published_checkpoint():
    ranks, new = start_ranks(tiny_model("mixtral"), 2), tiny_model("mixtral", seed=1)
    state = Reference(new).model.state_dict()
    assert state.keys() <= ranks[0].runner.model.parameters.shapes.keys()
    assert ranks[0].runner.model.parameters.covered_by(state)
    assert not ranks[0].runner.model.parameters.covered_by(state.keys() - {HEAD})
    update(ranks, state)
    assert torch.equal(outputs(ranks), outputs(start_ranks(new, 2)))


def test_fp8_is_updated_with_its_scales_and_only_by_its_like(tmp_path):
    source = tiny_model("deepseek-v3")
    old, new = (quantize(tiny_model("deepseek-v3", seed), (128, 128))[0] for seed in (0, 1))
    ranks = start_ranks(save(tmp_path / "old", source, old, quantization_config=BLOCK_FP8), 2)

    update(ranks, new)

    anew = start_ranks(save(tmp_path / "new", source, new, quantization_config=BLOCK_FP8), 2)
    assert torch.equal(outputs(ranks), outputs(anew))
    by_row, by_group = (quantize(source, (1, width))[0] for width in (None, 128))
    for other, message in [
        (tensors_of(source), "unquantized, and the model takes it as fp8 .* every 128 x 128"),
        (by_row, r"weight_scale has shape \[128, 1\]; config.json implies \(1, 2\)"),
        (by_group, r"weight_scale has shape \[128, 2\]; config.json implies \(1, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            update(ranks, other)
    with pytest.raises(ValueError, match="not finite"):
        update(ranks, new | {f"{DOWN}_scale": new[f"{DOWN}_scale"] / 0})


def test_a_tied_table_is_updated_by_either_name_but_cannot_be_untied(tmp_path):
    source, table = tiny_model("qwen2"), tensors_of(tiny_model("qwen2", seed=1))[EMBEDDING]
    ranks = [start(source)]

    update(ranks, {HEAD: table}, whole=False)

    mixed = save(tmp_path, source, tensors_of(source) | {EMBEDDING: table})
    assert torch.equal(outputs(ranks), outputs([start(mixed)]))
    with pytest.raises(ValueError, match="differ, and are one tensor"):
        update(ranks, {HEAD: table, EMBEDDING: -table}, whole=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, f"has no tensor {DOWN}"),
        (lambda w: w[:100], r"has shape \[100, 256\]"),
        (lambda w: w.int(), "stored as torch.int32"),
        (lambda w: w.index_fill(1, torch.tensor(200), torch.nan), "not finite"),
        (lambda w: w.float() * 1e6, "not finite as torch.float16"),
        (lambda w: w.to(torch.float8_e4m3fn), "float8_e4m3fn; config.json implies bf"),
    ],
)
def test_every_rank_refuses_a_bad_tensor_also_if_it_is_anothers(change, message):
    tensors = tensors_of(tiny_model("qwen3-moe"))
    weight = tensors.pop(DOWN)
    weights = tensors | ({DOWN: change(weight)} if change else {})
    for loaded in start_ranks(tiny_model("qwen3-moe"), 2, 2, dtype="float16"):
        with pytest.raises(ValueError, match=message):
            loaded.runner.model.parameters.check(weights, whole=True)
