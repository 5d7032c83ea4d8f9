"""Checkpoints as their makers publish them give transformers' logprobs, or a timely refusal."""

import json
import shutil

import pytest
import torch

from common.kernels.interface import FP8
from common.loader.weights import StoredWeights
from common.models.registry import fetch_model, read_spec
from common.runner.load import choose_sizes
from common.settings import WorkerSettings
from tests.support.checkpoints import (
    assert_equals_transformers,
    logprobs,
    save,
    start,
    start_ranks,
    tensors_of,
    together,
)
from tests.support.models import tiny_model
from tests.support.published_models import PUBLISHED, published_model
from tests.support.reference import Reference

PROMPT = list(range(30, 500, 5))


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_equals_transformers_on_two_ranks(tmp_path, name):
    folder, meant = published_model(name, tmp_path)
    ranks = start_ranks(folder, 2)

    ours, _ = together(logprobs, ranks, [PROMPT] * 2)

    assert_equals_transformers(ours, meant, PROMPT)
    mlp = ranks[0].runner.model.blocks[-1].mlp
    held = mlp.experts.gate_up if hasattr(mlp, "experts") else mlp.gate_up
    assert (held.weight.dtype == FP8) == name.endswith("fp8")
    assert bool(held.packing) == name.endswith(("mxfp4", "int4"))


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "deepseek-v3.2-fp8", "gemma-4-26b"])
def test_dummy_weights_take_the_published_format(tmp_path, name):
    loaded = start(published_model(name, tmp_path)[0], load_format="dummy", dtype="bfloat16")
    assert logprobs(loaded, PROMPT).isfinite().all()
    experts = loaded.runner.model.blocks[-1].mlp.experts
    assert (experts.down.weight.dtype == torch.bfloat16) == (name == "gemma-4-26b")


def test_glms_latents_are_normed_with_the_models_epsilon(tmp_path):
    """transformers has 1e-6 there, which is another norm for latents as small as these."""
    source = tiny_model("glm5")
    tensors, rank = tensors_of(source), read_spec(source).latent.rank
    for name, weight in tensors.items():
        if name.endswith(("q_a_proj.weight", "kv_a_proj_with_mqa.weight")):
            weight[: rank if "kv_a" in name else None] *= 0.003
    folder = save(tmp_path, source, tensors, rms_norm_eps=1e-5)
    reference = Reference(folder)
    for name, module in reference.model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = 1e-5

    expected = reference.logprobs(PROMPT[:1], [*PROMPT[1:], 0])

    torch.testing.assert_close(logprobs(start(folder), PROMPT), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("nested", [False, True])
def test_llama_4_opens_as_transformers_4_51_saved_it(tmp_path, nested):
    config = {"model_type": "llama4_text", "attn_temperature_tuning": 4}
    config = {"model_type": "llama4", "text_config": config} if nested else config
    name = "Llama4ForConditionalGeneration" if nested else "Llama4ForCausalLM"
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
    assert read_spec(tmp_path).config.attn_temperature_tuning is True


def test_a_context_that_needs_dual_chunk_attention_is_not_offered(tmp_path):
    chunked = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    config = {"max_position_embeddings": 1_010_000, "dual_chunk_attention_config": chunked}
    assert read_spec(save(tmp_path, tiny_model("qwen2"), **config)).max_positions == 262144


@pytest.mark.parametrize(("name", "dtype"), [("gemma3", torch.bfloat16), ("qwen3", torch.float16)])
def test_float16_is_taken_from_config_json_unless_the_model_overflows_it(tmp_path, name, dtype):
    spec = read_spec(save(tmp_path, tiny_model(name), dtype="float16"))
    assert choose_sizes(WorkerSettings(model=name), spec, on_gpu=True)[2] == dtype


def test_a_transposed_and_interleaved_stack_is_rounded_by_output():
    source = tiny_model("gpt-oss")
    experts = start(source, quantization="fp8").runner.model.blocks[0].mlp.experts
    up = tensors_of(source)["model.layers.0.mlp.experts.gate_up_proj"][5, :, 1::2].T.float()
    held = experts.layers(5)[0].dense(torch.float32)[len(up) :]
    torch.testing.assert_close(held, up, rtol=2**-4, atol=1e-5)


def test_an_update_rewrites_every_tensor_of_gpt_oss(tmp_path):
    folder, meant = published_model("gpt-oss-mxfp4", tmp_path)
    loaded, weights = (
        start(folder, load_format="dummy"),
        StoredWeights([folder / "model.safetensors"]),
    )
    parameters = loaded.runner.model.parameters

    assert not parameters.unknown(weights)
    parameters.check(weights, whole=True)
    parameters.assign(weights)

    assert_equals_transformers(logprobs(loaded, PROMPT), meant, PROMPT)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("glm4-moe", {"use_qk_norm": False, "attention_bias": False}),
        ("llama4", {"use_qk_norm": False, "attn_temperature_tuning": False}),
        ("llama4", {"num_experts_per_tok": 2}),
        ("gemma4", {"final_logit_softcapping": None}),
    ],
)
def test_settings_mean_what_they_do_in_transformers(tmp_path, name, config):
    folder = save(tmp_path, tiny_model(name), **config)
    assert_equals_transformers(logprobs(start(folder), PROMPT), folder, PROMPT)


def nested(architecture, model_type, /, **text):
    name = f"{architecture}ForConditionalGeneration"
    return {"architectures": [name], "model_type": model_type, "text_config": text}


def plain(architecture, model_type, **config):
    return {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type} | config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (nested("Gemma4", "gemma4"), "embeddings for each layer"),
        (nested("Gemma4", "gemma4", num_kv_shared_layers=2), "another's KV cache"),
        (plain("Gemma4", "gemma4_text", use_bidirectional_attention="all"), "bidirectional"),
        (nested("Mistral3", "mistral3", model_type="mistral4"), "model_type mistral4"),
        (plain("GptOss", "gpt_oss", swiglu_limit=9.0), "swiglu_limit 9"),
        (plain("MiniMaxM2", "minimax_m2", qk_norm_type="per_head"), "qk_norm_type per_head"),
        (plain("GlmMoeDsa", "glm_moe_dsa", indexer_rope_interleave=False), "indexer_rope"),
        (plain("DeepseekV3", "kimi_k9"), "model_type kimi_k9 .* code is never run"),
        (plain("Llama", "llama", rope_scaling={"type": "dynamic", "factor": 2.0}), "RoPE"),
    ],
)
def test_what_is_lacking_is_named_before_weights_are_fetched(
    tmp_path, monkeypatch, config, message
):
    def download(model, allow_patterns, **options):
        assert not any("safetensors" in pattern for pattern in allow_patterns)
        return tmp_path

    shutil.copy(tiny_model() / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(ValueError, match=message):
        fetch_model("some/model", None, weights=True, impl="auto")
