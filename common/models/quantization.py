"""Which quantized checkpoints can be run: those whose weights are FP8 values times scales.

Scales for activations and for the KV cache are not read. They only say how to round what Baton
keeps in 16 bits or scales as it goes, so the weights mean the same without them.
"""

from typing import Any

from common.kernels.scales import SCALE_GROUP

REMEDY = "use 16-bit or FP8 weights"
BLOCK = [SCALE_GROUP, SCALE_GROUP]
PLAIN_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision", "dense")
"""Of compressed-tensors. The others pack several weights into a byte, or leave some out."""


def check_quantization(config: dict[str, Any]) -> None:
    """`config` is the `quantization_config` of config.json."""
    method = config.get("quant_method")
    if method == "compressed-tensors":
        _check_compressed_tensors(config)
    elif method == "fp8":
        _check_block(config.get("weight_block_size"))
    elif method != "fbgemm_fp8":
        raise _refusal(f"the quantization {method}")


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
