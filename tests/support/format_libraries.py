"""Checkpoints written by the formats' own libraries, made on first use and kept between runs.

The libraries are installed into the tests' cache, and run in a process of their own, since they
pin other releases of Baton's dependencies and change what transformers does.
"""

import hashlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import load_file, save_file

from tests.support import ROOT, formats, models
from tests.support.formats import FORMATS, copy_text_files, only, write_pair
from tests.support.models import CACHE, tiny_model

PACKAGES = [
    # Later releases can no longer write actorder=group, which published checkpoints have.
    *("compressed-tensors==0.17.0", "loguru==0.8.0"),
    *("nvidia-modelopt==0.49.0", "nvidia-ml-py==13.620.70", "omegaconf==2.4.0", "pulp==3.3.2"),
    *("scipy==1.17.1", "autoawq==0.2.7.post3"),
]
AUTO_GPTQ = ["auto-gptq==0.7.1", "--python-version=3.11"]
"""It has no wheel for later Pythons, and only a module of plain Python is used."""

MODEL = "qwen3"
REPACKED = [name for name in FORMATS if not name.startswith("modelopt")]
"""The library packs the weights and scales that `tests.support.formats` chose."""
UNPACKED = [name for name in FORMATS if name.startswith("modelopt")]
"""`tests.support.formats` packs, and the library says what that means."""
EXPORTED = {
    "exported-fp8": (MODEL, "FP8_DEFAULT_CFG"),
    "exported-fp8-rows": (MODEL, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "exported-fp8-blocks": (MODEL, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "exported-nvfp4": ("qwen3-moe", "NVFP4_DEFAULT_CFG"),
    "exported-mxfp4": (MODEL, "MXFP4_DEFAULT_CFG"),
}
"""ModelOpt calibrates, exports and unpacks."""


def library_pair(name):
    """A quantized checkpoint, and a float32 one of the weights that it stands for."""
    recipe = b"".join(Path(f).read_bytes() for f in (__file__, formats.__file__, models.__file__))
    folder = _cached("formats", recipe, _write_in_another_process)
    return folder / name / "quantized", folder / name / "meant"


def _cached(kind, recipe, make):
    folder = CACHE / f"{kind}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        # Built elsewhere and renamed, since another test run may be making the same.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            make(draft := Path(scratch, kind))
            if not folder.exists():
                draft.rename(folder)
    return folder


def _install(target):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    for packages in PACKAGES, AUTO_GPTQ:
        subprocess.run([*pip, "--only-binary=:all:", "--target", target, *packages], check=True)


def _write_in_another_process(folder):
    site = _cached("libraries", repr([PACKAGES, AUTO_GPTQ, sys.version]).encode(), _install)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", __name__, site, folder], cwd=ROOT, env=env, check=True)


def _import_alone(site, name):
    """Without its packages' `__init__`, which import what only calibration needs."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(parts[depth - 1]))
        package.__path__ = [str(site.joinpath(*parts[:depth]))]
    return importlib.import_module(name)


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def _pack_awq(site, config, layer):
    utils = sys.modules.setdefault("awq.utils.utils", ModuleType("utils"))
    utils.get_best_device = lambda: "cpu"  # Its module needs accelerate.
    gemm = _import_alone(site, "awq.modules.linear.gemm").WQLinear_GEMM
    scales, zeros = layer.scale.T.float(), layer.zeros.T.float()
    return gemm.from_linear(_linear(layer.meant), 4, config["group_size"], False, scales, zeros)


def _pack_gptq(site, config, layer):
    linear = _import_alone(site, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = linear(config["bits"], config["group_size"], *layer.meant.shape[::-1], bias=False)
    packed.pack(_linear(layer.meant), layer.scale.float(), layer.zeros.float(), layer.g_idx)
    packed.scales = packed.scales.half()
    if config["checkpoint_format"] == "gptq_v2":
        packed.qzeros += 0x11111111  # As GPTQModel, which has no wheels, converts four bits.
    return packed


def _repack_by_layer(site, folder, scheme):
    """AutoAWQ and AutoGPTQ pack, and transformers spells the configuration."""
    from transformers import AwqConfig, GPTQConfig

    pack, spell = {"awq": (_pack_awq, AwqConfig), "gptq": (_pack_gptq, GPTQConfig)}[
        scheme.config["quant_method"]
    ]
    tensors = _tensors(tiny_model(MODEL))
    for module in filter(only(scheme), [name.removesuffix(".weight") for name in tensors]):
        packed = pack(site, scheme.config, scheme.rounded(module, tensors.pop(f"{module}.weight")))
        tensors |= {f"{module}.{key}": t.contiguous() for key, t in packed.state_dict().items()}
    copy_text_files(tiny_model(MODEL), folder, json.loads(spell(**scheme.config).to_json_string()))
    save_file(tensors, folder / "model.safetensors")


def _repack_compressed(folder, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model(MODEL), dtype=torch.float32)
    stated = {key: scheme.config[key] for key in ("config_groups", "ignore")}
    apply_quantization_config(model, QuantizationConfig(**stated))
    for name, module in model.requires_grad_(False).named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        layer = scheme.rounded(name, module.weight)
        values = {"weight": layer.meant, "weight_scale": layer.scale, "weight_g_idx": layer.g_idx}
        if layer.zeros is not None:
            values["weight_zero_point"] = (layer.zeros - (1 << scheme.options["bits"] - 1)).char()
        elif layer.tensor_scale is not None:
            values["weight_scale"] = layer.scale.float()
            values["weight_global_scale"] = 1 / layer.tensor_scale[None]
        else:
            values["weight_scale"] = 2.0 ** (layer.scale.float() - 127)
        for key in values.keys() & dict(module.named_parameters()):
            getattr(module, key).data = values[key]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    copy_text_files(tiny_model(MODEL), folder, None)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    compressor.update_config(folder)


def _export(folder, model, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model(model), dtype=torch.bfloat16)
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.arange(256)[None]))
    export_hf_checkpoint(model, export_dir=folder)


def _unpack_modelopt(parent, model):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

    stored, meant = _tensors(parent / "quantized"), _tensors(tiny_model(model))
    for name, weight in meant.items():
        if (scale := stored.get(f"{name}_scale")) is None:
            continue
        if scale.dtype == torch.float32 and scale.dim() == 4:
            kind, how = FP8QTensor, {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
        elif scale.dtype == torch.float32:
            kind, how = FP8QTensor, {"scale": scale.reshape(-1, 1)}
        elif scale.dtype == torch.uint8:
            kind, how = MXFP4QTensor, {"scale": scale.reshape(-1, 1), "block_sizes": {-1: 32}}
        else:
            kind, how = NVFP4QTensor, {"scale": scale, "block_sizes": {-1: 16}}
            how["double_scale"] = stored[f"{name}_scale_2"]
        meant[name] = kind(weight.shape, torch.float32, stored[name]).dequantize(**how).contiguous()
    copy_text_files(tiny_model(model), parent / "meant", None)
    save_file(meant, parent / "meant" / "model.safetensors", {"format": "pt"})


def _tensors(folder):
    return {
        k: v.clone() for path in folder.glob("*.safetensors") for k, v in load_file(path).items()
    }


def _write_all(site, folder):
    for name, scheme in FORMATS.items():
        quantized, _ = write_pair(folder / name, tiny_model(MODEL), scheme)
        if name in UNPACKED:
            _unpack_modelopt(folder / name, MODEL)
            continue
        shutil.rmtree(quantized)
        if scheme.config["quant_method"] == "compressed-tensors":
            _repack_compressed(quantized, scheme)
        else:
            _repack_by_layer(site, quantized, scheme)
    for name, (model, recipe) in EXPORTED.items():
        _export(folder / name / "quantized", model, recipe)
        _unpack_modelopt(folder / name, model)


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    _write_all(*map(Path, sys.argv[1:]))
