"""AutoAWQ's GEMM layout: four-bit integers with zero points, eight outputs to a word."""

from dataclasses import dataclass

from common.loader.quant.base import (
    EVERY_LAYER,
    Config,
    Matrix,
    Quantization,
    WeightFormat,
    ignored_in,
    unsupported,
)
from common.loader.quant.stored import FLOATS, INT32, StoredLayer

PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where in a word each of its eight outputs lies, counted from the lowest bits."""


@dataclass(frozen=True)
class Awq(WeightFormat):
    tensors = "qweight", "qzeros", "scales"

    def read(self, layer: StoredLayer) -> Matrix:
        (outputs, inputs), groups = layer.shape, layer.groups(self.group)
        words = layer.tensor("qweight", INT32, (inputs, -(-outputs // 8))).T
        zeros = layer.tensor("qzeros", INT32, (groups, -(-outputs // 8))).T
        return Matrix(
            layer.unpack_rows(words[:, layer.columns], 4, PLACES),
            layer.take(layer.tensor("scales", FLOATS, (groups, outputs)).T),
            layer.unpack_rows(zeros, 4, PLACES),
        )


def read_config(config: Config) -> Quantization:
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        raise unsupported(f"AWQ of {bits} bits", "of 4")
    for key in "version", "format", "checkpoint_format":
        if (layout := str(config.get(key) or "gemm").lower()) != "gemm":
            raise unsupported(f"AWQ's layout {layout}", "gemm")
    if config.get("backend") == "llm-awq":
        raise unsupported("AWQ's layout llm-awq", "gemm")
    if not config.get("zero_point", True):
        raise unsupported("AWQ without zero points")
    group = config.get("group_size") or config.get("q_group_size") or 128
    format = Awq("int4", max(group, 0), zeros=True)
    return Quantization({EVERY_LAYER: format}, [*ignored_in(config), "lm_head"])
