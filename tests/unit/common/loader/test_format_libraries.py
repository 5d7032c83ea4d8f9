"""Baton, and the tests' own packers, read each format as the library that defines it does."""

import json
import shutil

import pytest
import torch

from common.kernels.interface import FP8
from common.loader.checkpoint import MODELOPT_FILE
from tests.support.checkpoints import assert_equals_transformers, logprobs, save, start, tensors_of
from tests.support.format_libraries import EXPORTED, MODEL, REPACKED, UNPACKED, library_pair
from tests.support.formats import FORMATS, round_fp4, words, write_pair
from tests.support.models import tiny_model
from tests.support.reference import Reference

PROMPT = list(range(30, 400, 9))


@pytest.mark.parametrize("name", [*REPACKED, *EXPORTED])
def test_a_checkpoint_of_the_library_equals_transformers_on_its_unpacked_weights(name):
    folder, meant = library_pair(name)
    loaded = start(folder)
    assert loaded.runner.model.blocks[0].attention.qkv.weight.dtype in (FP8, torch.int16)
    assert_equals_transformers(logprobs(loaded, PROMPT), meant, PROMPT)


@pytest.mark.parametrize("name", REPACKED)
def test_the_tests_packers_write_the_bytes_of_the_library(tmp_path, name):
    def layers(folder):
        return {
            name: (tensor.dtype, tensor.shape, tensor.view(torch.uint8).numpy().tobytes())
            for name, tensor in tensors_of(folder).items()
            if "_proj" in name
        }

    ours, _ = write_pair(tmp_path, tiny_model(MODEL), FORMATS[name])
    theirs = layers(library_pair(name)[0])
    assert layers(ours).keys() == theirs.keys()
    assert not [name for name, tensor in layers(ours).items() if tensor != theirs[name]]


@pytest.mark.parametrize("name", UNPACKED)
def test_the_tests_packers_mean_what_modelopt_unpacks(tmp_path, name):
    _, ours = write_pair(tmp_path, tiny_model(MODEL), FORMATS[name])
    theirs = tensors_of(library_pair(name)[1])
    torch.testing.assert_close(tensors_of(ours), theirs, atol=0, rtol=1e-6)


def test_modelopts_own_file_is_read_if_config_json_names_no_quantization(tmp_path):
    source, meant = library_pair("exported-nvfp4")
    folder = shutil.copytree(source, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))

    loaded = start(folder)

    assert_equals_transformers(logprobs(loaded, PROMPT), meant, PROMPT)
    text = (folder / MODELOPT_FILE).read_text()
    (folder / MODELOPT_FILE).write_text(text.replace('"NVFP4"', '"W4A16_NVFP4"'))
    assert start(folder).checkpoint != loaded.checkpoint


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_stacks_of_experts_are_read_as_transformers_quantizes_them(tmp_path, method):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    source, config = tiny_model("qwen3-moe"), {"quant_method": method}
    meant = Reference(source).model.state_dict()
    stored = dict(meant)
    for name in [name for name in meant if ".experts." in name]:
        stack = stored.pop(name)
        if method == "mxfp4":
            layer, shape = round_fp4(stack.flatten(0, 1), 0, 32), (*stack.shape[:2], -1)
            stored[f"{name}_blocks"] = blocks = words(layer.codes, 4, torch.uint8).view(*shape, 16)
            stored[f"{name}_scales"] = scales = layer.scale.view(shape)
            weights = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
        else:
            config = (stated := FineGrainedFP8Config()).to_dict()
            stored |= Fp8Quantize(FineGrainedFP8HfQuantizer(stated)).convert({name: stack})
            scales = stored[f"{name}_scale_inv"].repeat_interleave(128, 1).repeat_interleave(128, 2)
            weights = stored[name].float() * scales
        meant[name] = weights.contiguous()

    loaded = start(save(tmp_path / "stored", source, stored, quantization_config=config))

    assert loaded.runner.model.blocks[0].mlp.experts.down.weight.dtype in (FP8, torch.int16)
    meant = save(tmp_path / "meant", source, meant)
    assert_equals_transformers(logprobs(loaded, PROMPT), meant, PROMPT)
