"""One tiny checkpoint for each `quant_method`, with as many of its formats as can be mixed.

Starting a cluster takes far longer than anything that it then computes, so each serves several.
"""

import json
import random
import re

import torch
from safetensors.torch import save_file

from common.loader.checkpoint import MODELOPT_FILE
from tests.support.checkpoints import tensors_of
from tests.support.formats import FORMATS, LAYERS, compressed_integers, gptq, only, write_pair
from tests.support.models import tiny_model
from tests.support.reference import Reference


def first_match(schemes):
    """`schemes` maps regular expressions for modules to their schemes."""

    def scheme_of(module):
        matching = (scheme for pattern, scheme in schemes.items() if re.match(pattern, module))
        return next(matching) if re.fullmatch(f"{LAYERS}|lm_head", module) else None

    return scheme_of


def awq_model(parent, seed=0):
    """With biases."""
    return *write_pair(parent, tiny_model("qwen2", seed), FORMATS["awq"]), {}


def gptq_model(parent):
    """With reordered groups in layers and experts, eight bits, and a packed head."""
    schemes = {
        r".*\.layers\.0\.": gptq(group=64, sym=False, desc_act=True),
        r".*\.layers\.1\.": gptq(bits=8, group=-1, sym=False),
        ".*": gptq(),
    }
    keys = "bits", "group_size", "sym", "desc_act"
    dynamic = {f"+:{at}": {key: each.config[key] for key in keys} for at, each in schemes.items()}
    source, scheme_of = tiny_model("qwen3-moe"), first_match(schemes)
    return *write_pair(parent, source, gptq(), scheme_of, dynamic=dynamic, lm_head=True), {}


def compressed_tensors_model(parent):
    """With MLA and shared experts."""
    names = {
        r".*\.0\.mlp\.": "w8a8",
        r".*\.0\.self_attn\.": "w4a16-actorder",
        r".*\.1\.mlp\.": "nvfp4",
        r".*\.2\.mlp\.": "w4a16",
        r".*\.[12]\.self_attn\.": "w4a16-asymmetric",
        "lm_head": "mxfp4",
    }
    groups = {
        name: FORMATS[name].config["config_groups"]["group_0"]
        | {"format": FORMATS[name].config["format"], "targets": [f"re:{pattern}"]}
        for pattern, name in names.items()
    }
    scheme_of = first_match({pattern: FORMATS[name] for pattern, name in names.items()})
    config = {"format": "mixed-precision", "config_groups": groups, "ignore": []}
    return *write_pair(parent, tiny_model("deepseek-v3"), FORMATS["w4a16"], scheme_of, **config), {}


def modelopt_model(parent):
    """FP8 attention and NVFP4 experts, which only hf_quant_config.json tells of."""
    source = tiny_model("mixtral")
    modules = [name.removesuffix(".weight") for name in tensors_of(source)]
    schemes = {
        module: FORMATS["modelopt-fp8" if "self_attn" in module else "modelopt-nvfp4"]
        for module in modules
        if re.fullmatch(LAYERS, module)
    }
    folder, meant = write_pair(parent, source, FORMATS["modelopt-fp8"], schemes.get)
    layers = {name: {"quant_algo": each.config["quant_algo"]} for name, each in schemes.items()}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / MODELOPT_FILE).write_text(json.dumps({"quantization": settings}))
    (folder / "config.json").write_text((source / "config.json").read_text())
    return folder, meant, {}


def mxfp4_model(parent):
    """Only the experts, in stacks."""
    source, scheme = tiny_model("qwen3-moe"), FORMATS["modelopt-mxfp4"]
    folder, meant = write_pair(parent, source, scheme, only(scheme, r".*\.experts\..*"))
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    stacks = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in (0, 2)):
        for stack, parts in stacks.items():
            modules = [f"{experts}.{expert}.{part}" for expert in range(8) for part in parts]
            codes, scales = (
                torch.cat([tensors.pop(f"{module}.{key}") for module in modules]).unflatten(
                    0, (8, -1)
                )
                for key in ("weight", "weight_scale")
            )
            tensors[f"{experts}.{stack}_blocks"] = codes.unflatten(2, (-1, 16))
            tensors[f"{experts}.{stack}_scales"] = scales
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, meant, {}


def int4_model(parent):
    """The worker rounds it, and the tests' own rounding says what that should give."""
    _, meant = write_pair(parent, tiny_model("qwen3"), compressed_integers(symmetric=False))
    return tiny_model("qwen3"), meant, {"quantization": "int4"}


MODELS = {
    "awq": awq_model,
    "gptq": gptq_model,
    "compressed-tensors": compressed_tensors_model,
    "modelopt": modelopt_model,
    "mxfp4": mxfp4_model,
    "int4": int4_model,
}
"""Each writes into a folder, and returns the checkpoint, what it stands for, and workers' flags."""


def ask(cluster, meant, longest, count, max_tokens):
    """Prompts and their outputs with logprobs: two one at a time, and then `count` at once."""
    sample = random.Random(0)
    lengths = [1, longest, *(sample.randrange(2, longest // 4) for _ in range(count))]
    prompts = [Reference(meant).random_prompt(n, seed) for seed, n in enumerate(lengths)]
    outputs = cluster.client.complete_all(prompts[:2], max_tokens, at_once=1, logprobs=0)
    outputs += cluster.client.complete_all(prompts[2:], max_tokens, logprobs=0)
    assert cluster.total("decode", "kv_bytes_received") > 0
    return prompts, outputs
