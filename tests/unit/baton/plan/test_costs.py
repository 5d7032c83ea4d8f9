"""The cost model: its fit, its scaling and its file."""

import json
from pathlib import Path

import pytest
from msgspec.structs import astuple, replace

from baton.tools.costs.fitting import fit
from baton.tools.costs.ranks import RankLoad
from baton.tools.costs.shape import read_context, read_shape
from baton.tools.costs.step import Observation, StepCost, load, save
from baton.tools.plan.shipped import H100_8B
from tests.unit.baton.plan.conftest import QWEN3_8B

LABELS = {"shape": QWEN3_8B, "kv_tokens": 1000, "device": "card", "source": "a test"}


def terms(step):
    """All the times."""
    return (*astuple(step)[:7], step.per_routed_token, step.batched)


def decode_step(rows, length, seconds):
    return Observation(seconds, decodes=rows, decode_context=rows * length)


def prefill_step(tokens, seconds):
    return Observation(seconds, prompt_tokens=tokens, prompt_context=tokens * (tokens + 1) // 2)


def observed(cost):
    steps = [decode_step(rows, n, 1) for rows in (1, 16, 200) for n in (100, 4000)]
    steps += [prefill_step(tokens, 1) for tokens in (64, 256, 1024, 8192)]
    return [Observation(**vars(step) | {"seconds": cost.predict(step)}) for step in steps]


@pytest.mark.parametrize("batched", [0, 5e-4])
def test_a_fit_recovers_the_costs_behind_its_observations(batched):
    true = StepCost(1e-3, 256 * 2e-5, 2e-5, 3e-6, 4e-8, 1e-9, batched=batched)
    true = true.shaped_for(RankLoad(QWEN3_8B))
    costs = fit(observed(true), **LABELS)
    assert terms(costs.step) == pytest.approx(terms(true), rel=1e-6)
    assert costs.worst_error < 1e-6


def test_a_fit_that_saw_no_lone_stream_does_not_take_it_to_be_faster():
    true = StepCost(1e-3, 256 * 2e-5, 2e-5, 3e-6, 4e-8, 1e-9, batched=5e-4)
    true = true.shaped_for(RankLoad(QWEN3_8B))
    step = fit([seen for seen in observed(true) if seen.decodes != 1], **LABELS).step
    assert (step.fixed, step.batched) == pytest.approx((1.5e-3, 0))


def test_no_cost_is_negative_whatever_the_noise():
    costs = fit(observed(StepCost(5e-3, 0, 2e-5, 0, -1e-9, 1e-9)), **LABELS)
    assert min(terms(costs.step)[:6]) == 0
    assert costs.worst_error > 0.001


@pytest.mark.parametrize(
    ("observations", "complaint"),
    [
        ([], "at least 3 kinds"),
        ([decode_step(1, 9, 0.01)] * 9, "has 1 and 0"),
        ([decode_step(1, 9, 0)], "takes time"),
        ([prefill_step(9, float("nan"))], "takes time"),
    ],
)
def test_a_fit_refuses_too_little_or_nonsense(observations, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(observations, **LABELS)


def test_costs_and_pool_follow_the_shape():
    costs = load(H100_8B)
    deeper = replace(QWEN3_8B, layers=72)
    step = 64, 64_000, 512, 200_000
    assert costs.step_for(QWEN3_8B).seconds(*step) == pytest.approx(costs.step.seconds(*step))
    assert 1.9 < costs.step_for(deeper).seconds(*step) / costs.step.seconds(*step) < 2.01
    assert costs.kv_tokens_for(QWEN3_8B) == costs.kv_tokens
    assert 0 < costs.kv_tokens_for(deeper) < costs.kv_tokens / 2
    assert costs.kv_tokens_for(replace(QWEN3_8B, layers=360)) == 0


def test_a_lone_stream_takes_as_long_as_its_weights_take_to_read():
    costs, wider = load(H100_8B), replace(QWEN3_8B, hidden_size=3 * 4096)
    ratio = costs.step_for(wider).seconds(1, 100, 0, 0) / costs.step.seconds(1, 100, 0, 0)
    assert ratio == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"], ids=["as written", "from Notepad"])
def test_a_file_of_format_1_means_what_it_meant_to_the_release_that_wrote_it(tmp_path, start):
    """The file has every optional key. Release 0.1.0 wrote it, and computed these figures."""
    written = Path(__file__).with_name("costs_format_1.json").read_bytes()
    (tmp_path / "costs.json").write_bytes(start + written)

    costs, step = load(tmp_path / "costs.json"), (8, 8000, 512, 200_000)

    larger = replace(costs.shape, layers=54, weight_bytes=2)
    assert costs.step.seconds(*step) == pytest.approx(0.015115355310873647)
    assert costs.step_for(larger).seconds(*step) == pytest.approx(0.03646113641273842)
    assert costs.kv_tokens_for(replace(costs.shape, layers=30)) == 442_968
    save(costs, tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == written


def test_a_saved_file_loads(tmp_path):
    save(load(H100_8B), tmp_path / "costs.json")
    assert load(tmp_path / "costs.json") == load(H100_8B)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda costs: costs.update(format=3, other=1), "its format is 3"),
        (lambda costs: costs.pop("shape"), "shape"),
        (lambda costs: costs["step"].update(fixed=-1), "step.fixed"),
        (lambda costs: costs["step"].update(dict.fromkeys(costs["step"], 0)), "no time"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, change, complaint):
    costs = json.loads(H100_8B.read_text())
    change(costs)
    (tmp_path / "bad.json").write_text(json.dumps(costs))
    with pytest.raises(ValueError, match=f"bad.json .*{complaint}"):
        load(tmp_path / "bad.json")


def test_the_shape_is_read_from_the_configuration(model):
    shape = read_shape(model)
    assert shape == QWEN3_8B
    assert RankLoad(shape).bytes_stored == pytest.approx(2 * 8.19e9, rel=0.001)
    assert shape.kv_token_bytes * 8192 == pytest.approx(1.2e9, rel=0.01)


@pytest.mark.parametrize(
    ("more", "context"),
    [
        ({"sliding_window": 4096, "use_sliding_window": False}, 40_960),
        ({"sliding_window": 4096, "model_type": "mistral"}, 40_960),
        (
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 4,
                    "original_max_position_embeddings": 2**15,
                }
            },
            2**17,
        ),
    ],
)
def test_the_context_is_the_one_that_a_worker_allows(model, more, context):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | more))
    assert read_context(model) == context
