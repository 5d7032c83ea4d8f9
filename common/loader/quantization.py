"""Which quantized checkpoints can be run: those whose weights are FP8 values times scales.

Scales for activations and for the KV cache are not read. They only say how to round what Baton
keeps in 16 bits or scales as it goes, so the weights mean the same without them.
"""

import re
from typing import Any

from common.kernels.scales import SCALE_GROUP

REMEDY = "use 16-bit or FP8 weights"
BLOCK = [SCALE_GROUP, SCALE_GROUP]
PLAIN_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision", "dense")
"""Of compressed-tensors. The others pack several weights into a byte, or leave some out."""
QUANTIZED = re.compile(r"model\.layers\..*(_proj|_proj_with_mqa|\.w[123])\.weight")
"""The tensors that are FP8 unless the configuration excludes them."""


def check_quantization(config: dict[str, Any]) -> None:
    """`config` is the `quantization_config` of config.json."""
    method = config.get("quant_method")
    if method == "compressed-tensors":
        _check_compressed_tensors(config)
    elif method == "fp8":
        _check_block(config.get("weight_block_size"))
    elif method != "fbgemm_fp8":
        raise _refusal(f"the quantization {method}")


def scale_shape(
    config: dict[str, Any], name: str, shape: tuple[int, ...]
) -> tuple[int, int] | None:
    """Of the scales that such a checkpoint has for a tensor, or None if the tensor is not FP8."""
    module = name.removesuffix(".weight")
    keys = "ignore", "ignored_layers", "modules_to_not_convert"
    excluded = [each for key in keys for each in config.get(key) or ()]
    if not config or not QUANTIZED.fullmatch(name) or _is_among(module, excluded):
        return None
    strategy = "block" if config.get("weight_block_size") else "channel"
    if config["quant_method"] == "compressed-tensors":
        strategies = [
            group["weights"].get("strategy")
            for group in (config.get("config_groups") or {}).values()
            if isinstance(group, dict) and group.get("weights")
            if "Linear" in group["targets"] or _is_among(module, group["targets"])
        ]
        if not strategies:
            return None
        strategy = strategies[0]
    blocks, groups = (-(-size // SCALE_GROUP) for size in shape)
    return {"block": (blocks, groups), "group": (shape[0], groups)}.get(strategy, (shape[0], 1))


def _is_among(module: str, patterns: list[str]) -> bool:
    """A pattern is a part of the module's path, or a regular expression after `re:`."""
    return any(
        re.match(each[3:], module) if each.startswith("re:") else f".{each}." in f".{module}."
        for each in patterns
    )


def _check_compressed_tensors(config: dict[str, Any]) -> None:
    if config.get("transform_config"):
        raise _refusal("rotated weights (transform_config)")
    groups = [g for g in (config.get("config_groups") or {}).values() if isinstance(g, dict)]
    for part in config, config.get("sparsity_config") or {}, *groups:
        if (stored := part.get("format")) and stored not in PLAIN_FORMATS:
            raise _refusal(f"the format {stored}")
    for group in groups:
        if not (weights := group.get("weights")):
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if kind != "float8":
            raise _refusal(f"{kind} weights")
        if not weights.get("symmetric", True):
            raise _refusal("zero points")
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise _refusal("reordered groups (actorder)")
        _check_block(weights.get("block_structure"))


def _check_block(block: list[int] | str | None) -> None:
    if block not in (None, BLOCK, f"{SCALE_GROUP}x{SCALE_GROUP}"):
        raise ValueError(f"FP8 scales for blocks of {block} are not supported, only of {BLOCK}")


def _refusal(what: str) -> ValueError:
    return ValueError(f"checkpoints with {what} are not supported: {REMEDY}")
