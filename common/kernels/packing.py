"""How weights of four or eight bits lie in memory. Every checkpoint format is brought into this.

A row is 16-bit words. Each run of PLANE words holds several planes of PLANE neighbouring inputs,
the first in the lowest bits. One shift and one mask thus give a tile for a tensor core.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

PLANE = 32
ROW_MULTIPLE = 128
"""Rows are padded to a multiple of so many inputs."""
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of a four-bit float, whose highest bit is its sign."""

CodeType = Literal["int4", "int8", "e2m1"]


@dataclass(frozen=True)
class Packing:
    """What turns a layer's codes into weights: (code - zero) * scale * row_scale."""

    codes: CodeType
    inputs: int
    """Without the padding."""
    group: int
    """The inputs that share a scale: `inputs`, 16, or a multiple of PLANE."""
    scale: Tensor
    """[outputs, groups], of any 16-bit or 32-bit float type. The last group may be short."""
    zeros: Tensor | None = None
    """uint8 [outputs, groups]. Without it, integers count from the middle of their range."""
    row_scale: Tensor | None = None
    """float32 [outputs, 1]"""
    order: Tensor | None = None
    """int32 [inputs]: the feature that each input is, where a format reorders them by group.
    A feature may come twice, to fill a group with weights of zero. Experts have a row
    each: [experts, inputs]."""

    @property
    def bits(self) -> int:
        return code_bits(self.codes)

    def select(self, rows: Callable[[Tensor], Tensor]) -> "Packing":
        zeros, row_scale = (None if t is None else rows(t) for t in (self.zeros, self.row_scale))
        return replace(self, scale=rows(self.scale), zeros=zeros, row_scale=row_scale)

    def dense(self, words: Tensor, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs], still in `order`."""

        def by_input(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group, 1)[:, : self.inputs]

        codes = unpack(words, self.bits)[:, : self.inputs]
        if self.codes == "e2m1":
            table = torch.tensor([*E2M1, *(-size for size in E2M1)], device=words.device)
            values = table[codes.int()]
        else:
            middle = 1 << self.bits - 1
            values = codes.float() - (middle if self.zeros is None else by_input(self.zeros))
        values *= by_input(self.scale)
        return (values if self.row_scale is None else values * self.row_scale).to(dtype)


def code_bits(codes: CodeType) -> int:
    return 8 if codes == "int8" else 4


def pack(codes: Tensor, bits: int) -> Tensor:
    """From unsigned codes, [outputs, inputs], to words."""
    planes = F.pad(codes, (0, -codes.shape[1] % ROW_MULTIPLE)).unflatten(1, (-1, 16 // bits, PLANE))
    words = planes[:, :, 0].to(torch.int16)
    for plane in range(1, 16 // bits):
        words |= planes[:, :, plane].to(torch.int16) << plane * bits
    return words.flatten(1)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The codes in uint8, with the padding."""
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=words.device)[:, None]
    planes = words.unflatten(1, (-1, 1, PLANE)) >> shifts & (1 << bits) - 1
    return planes.flatten(1).to(torch.uint8)
