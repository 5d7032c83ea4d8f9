"""Layers that load their own shard of a checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.kernels.interface import FP8, FP8_MAX, Linear, Norm
from common.kernels.scales import SCALE_GROUP
from common.models.ranks import ALONE, Ranks
from common.models.weights import Weights

ALL = slice(None)


@dataclass(frozen=True)
class Shard:
    """One of `size` tensor-parallel ranks."""

    rank: int = 0
    size: int = 1

    def part(self, units: int, width: int = 1) -> slice:
        """This rank's features, of `units` indivisible ones. With too few, ranks share one."""
        if units % self.size and self.size % units:
            raise ValueError(f"{units} heads or features cannot be split among {self.size} ranks")
        first = self.rank * units // self.size
        return slice(first * width, (first + self.count(units)) * width)

    def count(self, units: int) -> int:
        return max(1, units // self.size)


@dataclass(frozen=True)
class Loader:
    weights: Weights
    device: torch.device
    dtype: torch.dtype
    quantize: bool = False
    shard: Shard = Shard()
    """Of all but the experts."""
    ranks: Ranks = ALONE

    def tensor(self, name: str, *shape: int, part: slice = ALL) -> Tensor:
        return self.weights.read(name, shape, (part,)).to(self.device, self.dtype)

    def table(self, name: str, *shape: int) -> Tensor:
        """A row for each token. The kernels take no FP8 here, so its scales are applied now."""
        weight = self.weights.read(name, shape, (ALL,)).to(self.device)
        if weight.dtype != FP8:
            return weight.to(self.dtype)
        scale = self.weights.scales(name, shape).to(self.device)
        return Linear(weight, scale=scale).dense(self.dtype)

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", size), eps)

    def column_linear(self, parts: dict[str, int], width: int, inputs: int, bias: bool) -> Linear:
        """Layers with one input, fused, and split among ranks by output.

        `parts` gives each one's outputs, in indivisible units of `width` features.
        """
        pieces = [
            self._linear(name, (units * width, inputs), self.shard.part(units, width), ALL, bias)
            for name, units in parts.items()
        ]
        if len({None if piece.scale is None else piece.scale.shape[1] for piece in pieces}) > 1:
            raise ValueError(f"{', '.join(parts)} are fused, and must be quantized alike")
        return Linear(
            torch.cat([piece.weight for piece in pieces]),
            _join([piece.bias for piece in pieces]),
            _join([piece.scale for piece in pieces]),
        )

    def row_linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        """A layer split among ranks by input. Its outputs are the sum of theirs."""
        first = self.shard.rank == 0
        return self._linear(name, (outputs, inputs), ALL, self.shard.part(inputs), bias and first)

    def _linear(
        self, name: str, shape: tuple[int, int], rows: slice, columns: slice, bias: bool
    ) -> Linear:
        weight = self.weights.read(f"{name}.weight", shape, (rows, columns))
        weight = weight.to(self.device).contiguous()
        offset = self.tensor(f"{name}.bias", shape[0], part=rows) if bias else None
        if weight.dtype == FP8:
            scale = self.weights.scales(f"{name}.weight", shape)[rows]
            if scale.shape[1] > 1 and columns != ALL:
                if weight.shape[1] % SCALE_GROUP:
                    raise ValueError(
                        f"{name} cannot be split among {self.shard.size} ranks: each needs whole "
                        f"groups of {SCALE_GROUP} inputs, which share an FP8 scale"
                    )
                scale = scale[:, columns.start // SCALE_GROUP : columns.stop // SCALE_GROUP]
            return Linear(weight, offset, scale.to(self.device).contiguous())
        if self.quantize:
            scale = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
            return Linear((weight / scale).to(FP8), offset, scale)
        return Linear(weight.to(self.dtype), offset)


def _join(tensors: list[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if present else None
