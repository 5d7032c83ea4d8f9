"""Four-bit floats (e2m1), two to a byte with the first in the low bits: NVFP4 and MXFP4."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from common.loader.quant.base import Config, Matrix, Quantization, WeightFormat, ignored_in
from common.loader.quant.stored import FLOATS, FP8, UINT8, StoredLayer

if TYPE_CHECKING:
    from torch import Tensor

NV_GROUP, MX_GROUP = 16, 32


@dataclass(frozen=True)
class Nvfp4(WeightFormat):
    """An FP8 scale for each group, and one more for the tensor. With ModelOpt's names."""

    tensors = "weight", "weight_scale", "weight_scale_2", "input_scale"

    def read(self, layer: StoredLayer) -> Matrix:
        codes = _codes(layer, self.tensors[0])
        # bfloat16 holds every FP8 value exactly.
        scale = layer.by_group("weight_scale", FP8, self.group).bfloat16()
        return Matrix(codes, scale, row_scale=self.tensor_scale(layer))

    def tensor_scale(self, layer: StoredLayer) -> Tensor:
        return layer.by_group(self.tensors[2], FLOATS, 0).float()


@dataclass(frozen=True)
class Mxfp4(WeightFormat):
    """A power of two for each group. With ModelOpt's names."""

    tensors = "weight", "weight_scale"

    def read(self, layer: StoredLayer) -> Matrix:
        return Matrix(_codes(layer, self.tensors[0]), self.powers(layer))

    def powers(self, layer: StoredLayer) -> Tensor:
        exponents = layer.by_group(self.tensors[1], UINT8, self.group)
        return (exponents.float() - 127).exp2().bfloat16()


@dataclass(frozen=True)
class Mxfp4Blocks(Mxfp4):
    """As transformers saves stacks of experts, with a dimension for the groups."""

    tensors = "blocks", "scales"

    def read(self, layer: StoredLayer) -> Matrix:
        shape = layer.shape[0], layer.groups(self.group), self.group // 2
        words = layer.tensor("blocks", UINT8, shape).flatten(1)
        return Matrix(layer.unpack_columns(words, 4), self.powers(layer))


def read_mxfp4_config(config: Config) -> Quantization:
    return Quantization({"experts": Mxfp4Blocks("e2m1", MX_GROUP)}, ignored_in(config))


def _codes(layer: StoredLayer, suffix: str) -> Tensor:
    outputs, inputs = layer.shape
    return layer.unpack_columns(layer.tensor(suffix, UINT8, (outputs, inputs // 2)), 4)
