"""--quantization: formats that read 16-bit weights and round them to the nearest code.

They round whole rows before a rank takes its columns, so that workers with different numbers of
ranks hold the same weights.
"""

import math
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from common.kernels.interface import FP8, FP8_MAX
from common.loader.quant.base import SMALLEST_GROUP, Matrix, WeightFormat
from common.loader.quant.stored import FLOATS, StoredLayer

INT4_GROUP = 128
SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class RoundedFp8(WeightFormat):
    tensors = ("weight",)

    def read(self, layer: StoredLayer) -> Matrix:
        weight = _whole_rows(layer)
        scale = weight.abs().amax(dim=1, keepdim=True).clamp(min=SMALLEST_SCALE) / FP8_MAX
        return Matrix((weight[:, layer.columns] / scale).to(FP8), scale)


@dataclass(frozen=True)
class RoundedInt4(WeightFormat):
    """Each group's 16 codes span its weights, and one of them is exactly zero."""

    tensors = ("weight",)

    def read(self, layer: StoredLayer) -> Matrix:
        weight = _whole_rows(layer)
        groups = F.pad(weight, (0, -weight.shape[1] % self.group)).unflatten(1, (-1, self.group))
        low, high = groups.amin(dim=2).clamp(max=0), groups.amax(dim=2).clamp(min=0)
        scale = ((high - low) / 15).clamp(min=SMALLEST_SCALE).bfloat16()
        zeros = (-low / scale).round().clamp(0, 15)
        codes = ((groups / scale[..., None]).round() + zeros[..., None]).clamp(0, 15)
        return Matrix(codes.flatten(1)[:, layer.columns].byte(), scale, zeros.byte())


def rounded_format(rounding: str, inputs: int) -> WeightFormat:
    if rounding == "fp8":
        return RoundedFp8("fp8")
    return RoundedInt4("int4", max(math.gcd(inputs, INT4_GROUP), SMALLEST_GROUP), zeros=True)


def _whole_rows(layer: StoredLayer) -> Tensor:
    return replace(layer, columns=slice(None)).part("weight", FLOATS).float()
