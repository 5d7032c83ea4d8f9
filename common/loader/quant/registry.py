"""Which module reads a `quantization_config`."""

import re
from collections.abc import Callable
from typing import Any

from common.loader.quant import awq, compressed_tensors, fp4, fp8, gptq, modelopt
from common.loader.quant.base import Config, Quantization, unsupported

METHODS: dict[str, Callable[[Config], Quantization]] = {
    "awq": awq.read_config,
    "compressed-tensors": compressed_tensors.read_config,
    "fbgemm_fp8": fp8.read_config,
    "fp8": fp8.read_config,
    "gptq": gptq.read_config,
    "modelopt": modelopt.read_config,
    "mxfp4": fp4.read_mxfp4_config,
}
"""By `quant_method`."""


def read_quantization(stated: dict[str, Any]) -> Quantization:
    """From a model's whole configuration. Raises ValueError for what cannot be loaded."""
    text = stated.get("text_config") or {}
    if not (config := stated.get("quantization_config") or text.get("quantization_config")):
        return Quantization()
    try:
        method = str(config.get("quant_method")).lower()
        if "quant_algo" in config or "quantization" in config:  # ModelOpt often names no method.
            method = "modelopt"
        if method not in METHODS:
            raise unsupported(f"the quantization {method}", ", ".join(METHODS))
        return METHODS[method](config)
    except KeyError as key:
        raise ValueError(f"the model's quantization_config lacks {key}") from None
    except (TypeError, AttributeError, re.error) as error:
        raise ValueError(f"the model's quantization_config is damaged: {error}") from None


def check_rounding(rounding: str, quantization: Quantization) -> None:
    """`rounding` is --quantization. In an FP8 checkpoint, fp8 rounds the 16-bit layers too."""
    all_fp8 = {rounding, *(format.codes for format in quantization.formats)} == {"fp8"}
    if quantization and rounding != "auto" and not all_fp8:
        raise ValueError(
            f"--quantization {rounding} rounds 16-bit weights, and these are quantized already: "
            "leave the flag out"
        )
