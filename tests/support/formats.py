"""Quantized copies of a 16-bit checkpoint, written without the formats' libraries.

    python -m tests.support.formats SOURCE DESTINATION [FORMAT]

writes one, by default in compressed-tensors' W4A16, on the GPU if there is one. The same source
always gives the same copy. `tests/unit/common/loader/test_format_libraries.py` holds these
packers to the libraries' output, byte for byte.
"""

import json
import re
import shutil
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

LAYERS = r"model\.layers\..*(_proj|_proj_with_mqa|\.w[123])"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = torch.float8_e4m3fn


@dataclass
class Rounded:
    codes: torch.Tensor
    """[outputs, inputs]: unsigned, or FP8."""
    scale: torch.Tensor
    meant: torch.Tensor
    """The float32 weights that all this stands for."""
    zeros: torch.Tensor | None = None
    g_idx: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None


@dataclass
class Scheme:
    config: dict
    round: Callable
    pack: Callable
    """From `Rounded` to a layer's tensors, by the last part of their names."""
    options: dict = field(default_factory=dict)

    def rounded(self, module, weight):
        # Layers with one input have one order of groups, as GPTQ's calibration gives them.
        parent, _, last = module.rpartition(".")
        seed = zlib.crc32(f"{parent} {last in ('o_proj', 'down_proj', 'w2')}".encode())
        return self.round(weight.float(), seed, **self.options)


def round_integers(weight, seed, bits, group, symmetric, reordered, dtype):
    inputs, top = weight.shape[1], (1 << bits) - 1
    group = group if group > 0 else inputs
    order = torch.arange(inputs)
    if reordered:
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
    order = order.to(weight.device)
    g_idx = order.argsort() // group
    groups = F.pad(weight[:, order], (0, -inputs % group)).unflatten(1, (-1, group))
    low, high = groups.amin(2).clamp(max=-1e-4), groups.amax(2).clamp(min=1e-4)
    scale = ((2 * high.maximum(-low) if symmetric else high - low) / top).to(dtype)
    # The first version of GPTQ cannot store a zero point of 0.
    zeros = (-low / scale).round().clamp(1, top)
    zeros = torch.full_like(zeros, 1 << bits - 1) if symmetric else zeros
    codes = ((weight / scale[:, g_idx]).round() + zeros[:, g_idx]).clamp(0, top)
    meant = (codes - zeros[:, g_idx]) * scale[:, g_idx]
    return Rounded(codes.int(), scale, meant, zeros.int(), g_idx.int())


def round_fp4(weight, seed, group):
    """NVFP4 in groups of 16, and MXFP4 in groups of 32."""
    needed, tensor_scale = weight.unflatten(1, (-1, group)).abs().amax(2) / 6, None
    if group == 16:
        tensor_scale = needed.max() / 448
        scale = (needed / tensor_scale).clamp(2**-9, 448).to(FP8)
        step = scale.float() * tensor_scale
    else:
        exponents = needed.log2().ceil().clamp(min=-127)
        scale, step = (exponents + 127).byte(), exponents.exp2()
    step, sizes = step.repeat_interleave(group, 1), E2M1.to(weight.device)
    index = torch.bucketize(weight.abs() / step, (sizes[1:] + sizes[:-1]) / 2)
    negative = (weight < 0) & (index > 0)
    meant = sizes[index] * step * (1 - 2 * negative)
    return Rounded((index + 8 * negative).int(), scale, meant, tensor_scale=tensor_scale)


def round_fp8(weight, seed):
    scale = weight.abs().max() / 448
    codes = (weight / scale).clamp(-448, 448).to(FP8)
    return Rounded(codes, scale, codes.float() * scale)


def words(codes, bits, dtype=torch.int32, order=None):
    """Packs each row, with its first code in the lowest bits."""
    each = dtype.itemsize * 8 // bits
    fields = F.pad(codes, (0, -codes.shape[1] % each)).unflatten(1, (-1, each)).long()
    shifts = torch.arange(0, each * bits, bits, device=codes.device)
    return (fields[..., order or slice(None)] << shifts).sum(2).to(dtype)


def awq(group=128):
    def pack(layer):
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": words(layer.codes.T, 4, order=order),
            "qzeros": words(layer.zeros.T, 4, order=order),
            "scales": layer.scale.T,
        }

    config = {"quant_method": "awq", "bits": 4, "group_size": group}
    config |= {"version": "gemm", "zero_point": True, "modules_to_not_convert": None}
    return Scheme(config, round_integers, pack, _integers(4, group, False, False, torch.float16))


def gptq(bits=4, group=128, sym=True, desc_act=False, version=1):
    def pack(layer):
        return {
            "qweight": words(layer.codes, bits).T,
            "qzeros": words(layer.zeros.T - (version == 1) * 1, bits),
            "scales": layer.scale.T,
            "g_idx": layer.g_idx,
        }

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    config |= {"desc_act": desc_act, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return Scheme(
        config, round_integers, pack, _integers(bits, group, sym, desc_act, torch.float16)
    )


def compressed_integers(bits=4, group=128, symmetric=True, actorder=False, packed=True):
    def pack(layer):
        middle, tensors = 1 << bits - 1, {"weight_scale": layer.scale}
        if packed:
            tensors["weight_packed"] = words(layer.codes, bits)
            tensors["weight_shape"] = torch.tensor(layer.codes.shape)
            zeros = words(layer.zeros.T, bits).T
        else:
            tensors["weight"], zeros = (layer.codes - middle).char(), (layer.zeros - middle).char()
        tensors |= {} if symmetric else {"weight_zero_point": zeros}
        return tensors | ({"weight_g_idx": layer.g_idx} if actorder else {})

    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric}
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    weights |= {"actorder": "group"} if actorder else {}
    config = compressed_config("pack-quantized" if packed else "int-quantized", weights)
    if not packed:
        inputs = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
        config["config_groups"]["group_0"]["input_activations"] = inputs
    options = _integers(bits, group, symmetric, actorder, torch.bfloat16)
    return Scheme(config, round_integers, pack, options)


def compressed_fp4(group):
    def pack(layer):
        tensors = {"weight_packed": words(layer.codes, 4, torch.uint8), "weight_scale": layer.scale}
        return tensors | ({"weight_global_scale": 1 / layer.tensor_scale[None]} if nv else {})

    nv = group == 16
    weights = {"type": "float", "num_bits": 4, "symmetric": True, "group_size": group}
    weights |= {"strategy": "tensor_group" if nv else "group"}
    weights |= {"scale_dtype": "torch.float8_e4m3fn" if nv else "torch.uint8"}
    config = compressed_config(f"{'nv' if nv else 'mx'}fp4-pack-quantized", weights)
    return Scheme(config, round_fp4, pack, {"group": group})


def compressed_config(layout, weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


def modelopt(algorithm):
    def pack(layer):
        codes = layer.codes if algorithm == "FP8" else words(layer.codes, 4, torch.uint8)
        tensors = {"weight": codes, "weight_scale": layer.scale}
        return tensors | ({"weight_scale_2": layer.tensor_scale} if algorithm == "NVFP4" else {})

    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    if algorithm == "FP8":
        return Scheme(config, round_fp8, pack)
    return Scheme(config, round_fp4, pack, {"group": 16 if algorithm == "NVFP4" else 32})


def _integers(bits, group, symmetric, reordered, dtype):
    return locals()


FORMATS = {
    "awq": awq(),
    "gptq": gptq(),
    "gptq-desc-act": gptq(group=64, sym=False, desc_act=True),
    "gptq-v2": gptq(group=32, sym=False, version=2),
    "gptq-int8": gptq(bits=8, group=-1, sym=False),
    "w4a16": compressed_integers(),
    "w4a16-asymmetric": compressed_integers(group=32, symmetric=False),
    "w4a16-actorder": compressed_integers(actorder=True),
    "w8a16": compressed_integers(bits=8, symmetric=False),
    "w8a8": compressed_integers(bits=8, group=-1, packed=False),
    "w4a8-asymmetric": compressed_integers(symmetric=False, packed=False),
    "nvfp4": compressed_fp4(16),
    "mxfp4": compressed_fp4(32),
    "modelopt-fp8": modelopt("FP8"),
    "modelopt-nvfp4": modelopt("NVFP4"),
    "modelopt-mxfp4": modelopt("MXFP4"),
}


def quantized(tensors, scheme_of, device="cpu"):
    """Yields each tensor's name, the tensors that store it, and the weights that those mean.

    `scheme_of` takes a module's name, and gives None to leave it in 16 bits.
    """
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if module == name or not (scheme := scheme_of(module)):
            yield name, {name: tensor}, tensor
            continue
        layer = scheme.rounded(module, tensor.to(device))
        packed = scheme.pack(layer).items()
        yield name, {f"{module}.{key}": t.contiguous().cpu() for key, t in packed}, layer.meant


def only(scheme, modules=LAYERS):
    return lambda module: scheme if re.fullmatch(modules, module) else None


def write_pair(parent, source, scheme, scheme_of=None, **config):
    """A quantized copy, and a float32 one of the weights that it stands for."""
    stored, meant = {}, {}
    for path in sorted(source.glob("*.safetensors")):
        for name, tensors, weight in quantized(load_file(path), scheme_of or only(scheme)):
            stored |= tensors
            meant[name] = weight
    folders = parent / "quantized", parent / "meant"
    for folder, tensors in zip(folders, (stored, meant), strict=True):
        copy_text_files(source, folder, scheme.config | config if tensors is stored else None)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folders


def write_copy(source, folder, scheme):
    """File by file, so that a large model need not fit into memory twice."""
    copy_text_files(source, folder, scheme.config)
    device, places = "cuda" if torch.cuda.is_available() else "cpu", {}
    for path in sorted(source.glob("*.safetensors")):
        layers = quantized(load_file(path), only(scheme), device)
        stored = {name: t for _, tensors, _ in layers for name, t in tensors.items()}
        save_file(stored, folder / path.name, {"format": "pt"})
        places |= dict.fromkeys(stored, path.name)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def copy_text_files(source, folder, quantization):
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file() and ".safetensors" not in path.name:
            shutil.copyfile(path, folder / path.name)
    if quantization:
        config = json.loads((source / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization})
        )


if __name__ == "__main__":
    source, destination, name = [*sys.argv[1:], "w4a16"][:3]
    write_copy(Path(source), Path(destination), FORMATS[name])
