"""The checkpoints of llm-compressor. Their activations' scales are not read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from common.loader.quant.base import (
    EVERY_LAYER,
    Config,
    Matrix,
    Quantization,
    WeightFormat,
    ignored_in,
    integer_codes,
    unsupported,
)
from common.loader.quant.fp4 import MX_GROUP, NV_GROUP, Mxfp4, Nvfp4
from common.loader.quant.fp8 import fp8_format
from common.loader.quant.stored import FLOATS, INT8, INT32, StoredLayer, type_name

if TYPE_CHECKING:
    from torch import Tensor

BYTE_LAYOUTS = ("int-quantized", "float-quantized", "naive-quantized")
LAYOUTS = (*BYTE_LAYOUTS, "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
CLASSES = {"Embedding": "embed_tokens", "Linear": EVERY_LAYER}
"""A target may also be a module's class."""
BESIDE_CODES = "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape", "input_scale"


@dataclass(frozen=True)
class SignedIntegers(WeightFormat):
    """One code in each int8."""

    tensors = "weight", *BESIDE_CODES

    def read(self, layer: StoredLayer) -> Matrix:
        return Matrix(
            self.read_codes(layer),
            layer.by_group("weight_scale", FLOATS, self.group),
            self._zeros(layer) if self.zeros else None,
            group_of=layer.group_of("weight_g_idx", self.group) if self.reordered else None,
        )

    def read_codes(self, layer: StoredLayer) -> Tensor:
        return self._unsigned(layer.part("weight", INT8))

    def _zeros(self, layer: StoredLayer) -> Tensor:
        """They are packed only beside packed weights, and not by early releases."""
        name, stored = "weight_zero_point", layer.get("weight_zero_point")
        if stored is None or type_name(stored) in INT8:
            return self._unsigned(layer.by_group(name, INT8, self.group))
        shape = -(-layer.shape[0] * self.bits // 32), layer.groups(self.group)
        return layer.unpack_rows(layer.tensor(name, INT32, shape), self.bits)

    def _unsigned(self, signed: Tensor) -> Tensor:
        return (signed.short() + (1 << self.bits - 1)).byte()


@dataclass(frozen=True)
class PackedIntegers(SignedIntegers):
    """Several inputs to an int32, already made unsigned."""

    tensors = "weight_packed", *BESIDE_CODES

    def read_codes(self, layer: StoredLayer) -> Tensor:
        shape = layer.shape[0], -(-layer.shape[1] * self.bits // 32)
        return layer.unpack_columns(layer.tensor("weight_packed", INT32, shape), self.bits)


@dataclass(frozen=True)
class PackedNvfp4(Nvfp4):
    """The tensor's scale divides here, where ModelOpt's multiplies."""

    tensors = "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"

    def tensor_scale(self, layer: StoredLayer) -> Tensor:
        return super().tensor_scale(layer).reciprocal()


@dataclass(frozen=True)
class PackedMxfp4(Mxfp4):
    tensors = "weight_packed", "weight_scale"


def read_config(config: Config) -> Quantization:
    if config.get("transform_config"):
        raise unsupported("rotated weights (transform_config)")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported(f"the format {sparse}")
    formats: dict[str, WeightFormat] = {}
    for group in (config.get("config_groups") or {}).values():
        layout = group.get("format") or config.get("format")
        # "dense" weights were calibrated, and saved in 16 bits.
        if group.get("weights") and layout != "dense":
            formats |= dict.fromkeys(group["targets"], _format(layout, group["weights"]))
    # As in the library, regular expressions are tried in alphabetical order, and before classes.
    targets = sorted(formats, key=lambda name: (name in CLASSES, name))
    rules = {CLASSES.get(name, name): formats[name] for name in targets}
    return Quantization(rules, ignored_in(config))


def _format(layout: str | None, weights: Config) -> WeightFormat:
    if layout not in LAYOUTS:
        raise unsupported(f"the format {layout}", ", ".join(LAYOUTS))
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    group, block = max(weights.get("group_size") or 0, 0), weights.get("block_structure")
    zeros = not weights.get("symmetric", True)
    reordered = bool(group) and weights.get("actorder") in (True, "group", "dynamic")
    if kind == "int" and not block:
        stored = PackedIntegers if layout == "pack-quantized" else SignedIntegers
        return stored(integer_codes(bits), group, zeros, reordered)
    if zeros or reordered:
        raise unsupported(f"{kind}{bits} weights and {'zero points' if zeros else 'actorder'}")
    if (kind, bits) == ("float", 8) and layout in BYTE_LAYOUTS:
        block = [*map(int, block.split("x"))] if isinstance(block, str) else block
        return fp8_format([1, group] if group else block)
    if (layout, group) == ("nvfp4-pack-quantized", NV_GROUP):
        return PackedNvfp4("e2m1", group, row_scale=True)
    if (layout, group) == ("mxfp4-pack-quantized", MX_GROUP):
        return PackedMxfp4("e2m1", group)
    raise unsupported(f"{kind}{bits} weights in {layout} with a scale for each {block or group}")
