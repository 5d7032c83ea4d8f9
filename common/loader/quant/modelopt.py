"""NVIDIA ModelOpt's checkpoints. Their activations' scales are not read."""

from common.kernels.scales import SCALE_GROUP
from common.loader.quant.base import (
    EVERY_LAYER,
    Config,
    Quantization,
    WeightFormat,
    ignored_in,
    unsupported,
)
from common.loader.quant.fp4 import MX_GROUP, NV_GROUP, Mxfp4, Nvfp4
from common.loader.quant.fp8 import fp8_format

NVFP4, MXFP4 = Nvfp4("e2m1", NV_GROUP, row_scale=True), Mxfp4("e2m1", MX_GROUP)
ALGORITHMS: dict[str, WeightFormat] = {
    "FP8": fp8_format(),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8_format(),
    "FP8_PB_WO": fp8_format([SCALE_GROUP, SCALE_GROUP]),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}
"""By `quant_algo`. Those with AWQ or SVD in their names also scale each layer's inputs."""


def read_config(config: Config) -> Quantization:
    """hf_quant_config.json has the same settings as config.json, one level down."""
    config = config.get("quantization", config)
    if not config["quant_algo"]:  # Only the KV cache was calibrated.
        return Quantization()
    if config["quant_algo"] != "MIXED_PRECISION":
        return Quantization({EVERY_LAYER: _format(config)}, ignored_in(config))
    layers = config["quantized_layers"].items()
    return Quantization({name: _format(each) for name, each in layers})


def _format(settings: Config) -> WeightFormat:
    if (algorithm := settings["quant_algo"].upper()) not in ALGORITHMS:
        raise unsupported(f"ModelOpt's {algorithm}", ", ".join(ALGORITHMS))
    format, group = ALGORITHMS[algorithm], settings.get("group_size")
    if format.group and group and group != format.group:
        raise unsupported(f"{algorithm} in groups of {group}", f"of {format.group}")
    return format
