"""A rank's tensors for a layer: how they are allocated, and how a stored matrix is put in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.kernels.interface import FP8, Linear
from common.kernels.packing import E2M1, PLANE, ROW_MULTIPLE, Packing, pack
from common.kernels.scales import SCALE_GROUP
from common.loader.quant.base import SMALLEST_GROUP, Matrix, WeightFormat

ALL = slice(None)
Arrange = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TensorPlace:
    """Holds some rows and columns of a tensor, unquantized however it is stored."""

    values: Tensor
    rows: slice = field(default_factory=lambda: ALL)
    columns: slice = field(default_factory=lambda: ALL)
    arrange: Arrange | None = None
    """Applied to all those rows at once."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values]

    def put(self, first: int, matrix: Matrix, format: WeightFormat) -> None:
        """`matrix` has the place's rows from `first` on."""
        dense = _dense(matrix, format, self.columns)
        if self.arrange:
            self.values.copy_(self.arrange(dense))
        else:
            self.values[first : first + len(dense)].copy_(dense)


class Grouping(NamedTuple):
    """How a rank holds its share of a layer's inputs in groups that the kernels take."""

    group: int
    inputs: int
    stored: Tensor
    """For each of these groups, the checkpoint's group that has its scale."""
    order: Tensor | None = None
    """The input of the share at each position, or -1 where a weight of zero fills up a group."""


@dataclass(frozen=True, kw_only=True)
class QuantizedPlace(TensorPlace):
    """Holds them as `Linear` does, in FP8 or packed."""

    scale: Tensor
    zeros: Tensor | None
    row_scale: Tensor | None
    block_rows: int
    grouping: Grouping

    @property
    def tensors(self) -> list[Tensor]:
        return [t for t in (self.values, self.scale, self.zeros, self.row_scale) if t is not None]

    def put(self, first: int, matrix: Matrix, format: WeightFormat) -> None:
        def write(place: Tensor | None, values: Tensor | None, every: int = 1) -> None:
            if place is not None and values is not None:
                values = (self.arrange(values) if self.arrange else values)[-first % every :: every]
                place[-(-first // every) :][: len(values), : values.shape[1]].copy_(values)

        assert matrix.scale is not None
        stored = self.grouping.stored.to(matrix.scale.device)
        zeros = None if matrix.zeros is None else matrix.zeros[:, stored]
        write(
            self.values,
            self._pack(matrix.values, zeros, format) if format.packed else matrix.values,
        )
        write(self.scale, matrix.scale[:, stored], self.block_rows)
        write(self.zeros, zeros)
        write(self.row_scale, matrix.row_scale)

    def _pack(self, codes: Tensor, zeros: Tensor | None, format: WeightFormat) -> Tensor:
        if (order := self.grouping.order) is not None:
            order, filler = order.to(codes.device), codes.new_tensor(1 << format.bits - 1)
            if zeros is not None:
                filler = zeros.repeat_interleave(self.grouping.group, 1)
            codes = codes[:, order].where(order >= 0, filler)
        return pack(codes, format.bits)


def allocate(
    format: WeightFormat,
    rows: int,
    scale_rows: int,
    grouping: Grouping,
    scale_type: torch.dtype,
    device: torch.device,
) -> Linear:
    """A quantized layer whose weights are all zero."""
    group, inputs, groups = grouping.group, grouping.inputs, len(grouping.stored)
    if format.codes == "float" or format.codes == "fp8":
        weight = torch.zeros(rows, inputs, dtype=FP8, device=device)
        return Linear(weight, scale=torch.ones(scale_rows, groups, device=device))
    words = (inputs + -inputs % ROW_MULTIPLE) * format.bits // 16
    scale = torch.zeros(rows, groups, dtype=scale_type, device=device)
    zeros = torch.zeros_like(scale, dtype=torch.uint8) if format.zeros else None
    row_scale = torch.ones(rows, 1, device=device) if format.row_scale else None
    packing = Packing(format.codes, inputs, group, scale, zeros, row_scale)
    return Linear(torch.zeros(rows, words, dtype=torch.int16, device=device), packing=packing)


def share_unit(format: WeightFormat) -> int:
    """A rank's share of a layer's inputs suits the kernels if it is a multiple of this."""
    if not format.group or format.reordered:
        return 1
    return SMALLEST_GROUP if format.packed else SCALE_GROUP


def held_group(format: WeightFormat, inputs: int, width: int) -> int | None:
    """The group size for a share of `width` inputs, or None if no kernel takes that share.

    If ranks cut the checkpoint's groups, these become smaller ones that repeat their scale.
    """
    stored = format.group or inputs
    group = stored if format.packed and width >= inputs else math.gcd(stored, width)
    if stored >= inputs or group >= width:
        return width
    if group % (SMALLEST_GROUP if format.packed else SCALE_GROUP):
        return None
    return SMALLEST_GROUP if group % PLANE else group


def group_reordered(
    format: WeightFormat, layers: list[Tensor], first: int, width: int
) -> list[Grouping]:
    """For `width` inputs from `first` on, of layers that name each input's group.

    The inputs are sorted by group. A share has only some of each group's inputs, so each is filled
    up to whole smaller groups. All layers and all ranks' shares get the same size, since experts
    are stacked and ranks must choose the same kernels.
    """
    unit = SMALLEST_GROUP if format.group % PLANE else PLANE
    if width == len(layers[0]) and unit == PLANE:
        unit = format.group

    def units(share: Tensor) -> Tensor:
        return -(-share.bincount() // unit)

    def grouping(share: Tensor) -> Grouping:
        groups, inputs = share.sort(stable=True)
        counts = units(share)
        fillers = counts * unit - share.bincount()
        order = torch.full((most * unit,), -1)
        order[torch.arange(width) + (fillers.cumsum(0) - fillers)[groups]] = inputs
        stored = torch.repeat_interleave(counts)
        return Grouping(unit, most * unit, F.pad(stored, (0, most - len(stored))), order)

    most = max(int(units(share).sum()) for layer in layers for share in layer.split(width))
    return [grouping(layer[first : first + width]) for layer in layers]


def with_order(linear: Linear, order: Tensor) -> Linear:
    assert linear.packing
    order = order.clamp(min=0).to(linear.weight.device, torch.int32)
    return replace(linear, packing=replace(linear.packing, order=order))


def _dense(matrix: Matrix, format: WeightFormat, columns: slice) -> Tensor:
    if matrix.scale is None:
        return matrix.values
    codes, first = matrix.values, columns.start or 0
    inputs = torch.arange(first, first + codes.shape[1])
    if matrix.group_of is not None:
        groups = matrix.group_of[inputs].to(codes.device)
    else:
        groups = (inputs // format.group if format.group else inputs * 0).to(codes.device)
    if format.codes == "e2m1":
        values = torch.tensor([*E2M1, *(-size for size in E2M1)], device=codes.device)[codes.int()]
    elif matrix.zeros is not None:
        values = codes.float() - matrix.zeros[:, groups]
    else:
        values = codes.float() - (1 << format.bits - 1 if format.packed else 0)
    values *= matrix.scale[:, groups]
    return values if matrix.row_scale is None else values * matrix.row_scale
