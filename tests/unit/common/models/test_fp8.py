"""FP8 checkpoints in the layouts that their makers write, and FP8 asked for by a flag."""

import pytest
import torch

from common.kernels.interface import FP8
from tests.support.checkpoints import logprobs, quantize, save, start, tensors_of
from tests.support.models import tiny_model
from tests.support.reference import Reference

PROMPT = list(range(30, 500, 4))
DOWN = "model.layers.1.mlp.down_proj.weight"
TENSOR, CHANNEL, GROUP, BLOCK = (None, None), (1, None), (1, 128), (128, 128)


def compressed(layout="float-quantized", **weights):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }


def reference(folder):
    return Reference(folder).logprobs(PROMPT[:1], [*PROMPT[1:], 0])


def divergence(expected, ours):
    """Kullback-Leibler, the mean over positions."""
    return float((expected.exp() * (expected - ours)).sum(1).mean())


LAYOUTS = {
    "compressed-tensors by channel": (compressed(), CHANNEL, "_scale", None),
    "compressed-tensors, weights only": (compressed("naive-quantized"), CHANNEL, "_scale", None),
    "compressed-tensors by tensor": (compressed(strategy="tensor"), TENSOR, "_scale", (1,)),
    "compressed-tensors by group": (
        compressed(strategy="group", group_size=128),
        GROUP,
        "_scale",
        None,
    ),
    "compressed-tensors by block": (
        compressed(strategy="block", block_structure=[128, 128]),
        BLOCK,
        "_scale",
        None,
    ),
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        BLOCK,
        "_scale_inv",
        None,
    ),
    "fp8 by tensor": ({"quant_method": "fp8", "weight_block_size": None}, TENSOR, "_scale_inv", ()),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, CHANNEL, "_scale", None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_equals_transformers_on_the_weights_that_it_stands_for(tmp_path, layout):
    config, block, suffix, scale_shape = LAYOUTS[layout]
    # Its K and V have 64 outputs, which is half a block.
    source = tiny_model("mistral")
    stored, meant = quantize(source, block, suffix)
    if scale_shape is not None:
        stored |= {k: v.reshape(scale_shape) for k, v in stored.items() if k.endswith(suffix)}

    loaded = start(save(tmp_path / "fp8", source, stored, quantization_config=config))

    assert loaded.runner.model.blocks[0].attention.qkv.weight.dtype == FP8
    expected = reference(save(tmp_path / "meant", source, meant))
    torch.testing.assert_close(logprobs(loaded, PROMPT), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dummy_weights_have_the_format_of_the_checkpoint(tmp_path, layout):
    config, block, suffix, _ = LAYOUTS[layout]
    config = config | {"ignore": ["re:.*layers.1.mlp.*", "model.layers.2.self_attn"]}
    source = tiny_model("qwen3")
    names = [name for name in tensors_of(source) if name.endswith("_proj.weight")]
    names = tuple(name for name in names if ".1.mlp" not in name and ".2.self_attn" not in name)
    folder = save(
        tmp_path, source, quantize(source, block, suffix, names)[0], quantization_config=config
    )

    def formats(loaded):
        layers = [(b.attention.qkv, b.mlp.output.linear) for b in loaded.runner.model.blocks]
        return [(e.weight.dtype, e.groups, e.block_rows) for both in layers for e in both]

    dummy = start(folder, load_format="dummy")
    assert formats(dummy) == formats(start(folder))
    assert formats(dummy)[0] == (FP8, 2 if block[1] else 1, 128 if block == BLOCK else 1)
    assert logprobs(dummy, PROMPT).isfinite().all()


def test_blocks_written_by_transformers_own_quantizer_stay_close(tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    source, config = tiny_model("qwen3"), FineGrainedFP8Config()
    tensors = tensors_of(source)
    linears = {name: tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert(linears)
    assert tensors[DOWN].dtype == FP8

    loaded = start(save(tmp_path, source, tensors, quantization_config=config.to_dict()))

    assert_close_to(reference(source), logprobs(loaded, PROMPT))


@pytest.mark.parametrize("name", ["lm_head.weight", "embed_tokens.weight"])
def test_an_fp8_table_of_tokens_gets_its_scales(tmp_path, name):
    stored, meant = quantize(tiny_model(), CHANNEL, names=(name,))
    loaded = start(save(tmp_path / "fp8", tiny_model(), stored, quantization_config=compressed()))
    expected = reference(save(tmp_path / "meant", tiny_model(), meant))
    torch.testing.assert_close(logprobs(loaded, PROMPT), expected, atol=1e-3, rtol=0)


def assert_close_to(expected, ours):
    """FP8 keeps three bits of a mantissa. That must cost little beside reading a wrong position."""
    assert 1e-5 < divergence(expected, ours) < divergence(expected, expected.roll(1, 0)) / 30


def test_quantizing_on_loading_rounds_each_row_and_stays_close():
    loaded = start(tiny_model("qwen3"), quantization="fp8")
    down = loaded.runner.model.blocks[1].mlp.output.linear
    exact = tensors_of(tiny_model("qwen3"))[DOWN].float()

    assert down.weight.dtype == FP8
    assert (down.weight.float().abs().amax(1) == 448).all(), "each row should use the whole range"
    torch.testing.assert_close(down.dense(torch.float32), exact, rtol=2**-4, atol=1e-6)
    assert_close_to(reference(tiny_model("qwen3")), logprobs(loaded, PROMPT))


def test_an_fp8_cache_takes_a_byte_a_value_and_stays_close():
    loaded = start(tiny_model("qwen3"), kv_dtype="fp8")
    assert loaded.runner.cache.pool.dtype == FP8
    assert_close_to(reference(tiny_model("qwen3")), logprobs(loaded, PROMPT))


def test_values_beyond_the_range_of_an_fp8_cache_are_clamped(tmp_path):
    tensors = tensors_of(tiny_model("qwen2"))
    tensors["model.layers.0.self_attn.v_proj.bias"][0] = 1000
    loaded = start(save(tmp_path, tiny_model("qwen2"), tensors), kv_dtype="fp8")

    assert logprobs(loaded, PROMPT).isfinite().all()
    assert loaded.runner.cache.pool[0, 0, 1].float().max() == 448


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (torch.ones(256, 12), r"weight_scale has shape \[256, 12\]"),
        (torch.ones(256, 1, dtype=torch.uint8), "weight_scale is stored as torch.uint8"),
    ],
)
def test_scales_of_another_shape_or_type_are_refused(tmp_path, scale, message):
    stored, _ = quantize(tiny_model(), CHANNEL)
    with pytest.raises(ValueError, match=message):
        start(
            save(
                tmp_path,
                tiny_model(),
                stored | {f"{DOWN}_scale": scale},
                quantization_config=compressed(),
            )
        )


def test_fused_layers_that_are_quantized_differently_are_refused(tmp_path):
    stored, _ = quantize(tiny_model(), CHANNEL, names=("up_proj.weight",))
    with pytest.raises(ValueError, match="up_proj are fused, and must be quantized alike"):
        start(save(tmp_path, tiny_model(), stored, quantization_config=compressed()))
