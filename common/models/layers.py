"""Layers that load their own shard of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from common.kernels.interface import FP8, Experts, Linear, Norm
from common.kernels.scales import SCALE_GROUP
from common.models.parameters import ALL, Arrange, Parameters, Part, Place, Slot, Source
from common.models.ranks import ALONE, Ranks
from common.models.weights import Shape, Weights

EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")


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
class Piece:
    """Rows of a linear layer that come from one stored matrix."""

    sources: list[Source]
    part: Part
    arrange: Arrange = lambda tensor: tensor


@dataclass(frozen=True)
class Loader:
    """Allocates a tensor, notes its slot in `parameters`, and fills it from `weights`."""

    weights: Weights
    device: torch.device
    dtype: torch.dtype
    quantize: bool = False
    shard: Shard = Shard()
    """Of all but the experts."""
    ranks: Ranks = ALONE
    parameters: Parameters = field(default_factory=Parameters)
    spellings: Callable[[str], list[str]] = lambda name: [name]
    """The names under which checkpoints store a tensor, the usual one first."""

    def tensor(
        self, name: str, *shape: int, part: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        values = self.empty(len(range(shape[0])[part]), *shape[1:], dtype=dtype)
        self.fill([name], shape, Place(values, part=(part,)))
        return values

    def table(self, name: str, *shape: int) -> Tensor:
        """A row for each token. The kernels take no FP8 here, so its scales are applied now."""
        return self.tensor(name, *shape)

    def norm(self, name: str, size: int, eps: float, offset: float = 0) -> Norm:
        """`offset` is added to the weight, which then needs float32."""
        if not offset:
            return Norm(self.tensor(f"{name}.weight", size), eps)
        values = self.empty(size, dtype=torch.float32)
        self.fill([f"{name}.weight"], (size,), Place(values, arrange=lambda w: w.float() + offset))
        return Norm(values, eps)

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        rows: slice = ALL,
        arrange: Arrange = lambda tensor: tensor,
    ) -> Linear:
        """The same on every rank, unless `rows` differ. `arrange` reorders the outputs."""
        return self._linear({name: (outputs, rows)}, inputs, ALL, bias, arrange)

    def column_linear(self, parts: dict[str, int], width: int, inputs: int, bias: bool) -> Linear:
        """Layers with one input, fused, and split among ranks by output.

        `parts` gives each one's outputs, in indivisible units of `width` features.
        """
        rows = {name: (n * width, self.shard.part(n, width)) for name, n in parts.items()}
        return self._linear(rows, inputs, ALL, bias)

    def row_linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        """A layer split among ranks by input. Its outputs are the sum of theirs."""
        first = self.shard.rank == 0
        if bias and not first:
            self.fill([f"{name}.bias"], (outputs,))
        return self._linear({name: (outputs, ALL)}, inputs, self.shard.part(inputs), bias and first)

    def experts(
        self, name: str, count: int, inner: int, hidden: int, parts: tuple[str, ...] = EXPERT_PARTS
    ) -> Experts:
        """This rank's, stored one by one as `parts` or stacked as transformers holds them."""
        sharing = self.ranks.size // self.ranks.expert_groups
        if inner % sharing:
            raise ValueError(
                f"an expert's {inner} features cannot be split among {sharing} ranks: "
                "raise --ep-size"
            )
        group, member = divmod(self.ranks.rank, sharing)
        mine = range(count)[Shard(group, self.ranks.expert_groups).part(count)]
        cut = Shard(member, sharing).part(inner)

        def stack(stacked: str, parts: tuple[str, ...], shape: Shape, part: Part) -> Linear:
            """Laid out as one tall matrix."""
            height, whole = shape[0], (count, len(parts) * shape[0], shape[1])
            pieces = [
                Piece(
                    self.sources(f"{name}.{expert}.{each}.weight", shape)
                    + [
                        Source(spelling, whole, expert, range(at * height, (at + 1) * height))
                        for spelling in self.spellings(f"{name}.{stacked}")
                    ],
                    part,
                )
                for expert in range(count)
                for at, each in enumerate(parts)
            ]
            return self._matrix(pieces, range(mine.start * len(parts), mine.stop * len(parts)))

        gate_up = stack("gate_up_proj", parts[:2], (inner, hidden), (cut, ALL))
        down = stack("down_proj", parts[2:], (hidden, inner), (ALL, cut))
        scales = [
            None if linear.scale is None else linear.scale.unflatten(0, (len(mine), -1))
            for linear in (gate_up, down)
        ]
        return Experts(
            gate_up.weight.unflatten(0, (len(mine), -1)),
            down.weight.unflatten(0, (len(mine), -1)),
            scales[0],
            scales[1],
            mine.start,
        )

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype or self.dtype)

    def sources(self, name: str, shape: Shape) -> list[Source]:
        return [Source(spelling, shape) for spelling in self.spellings(name)]

    def stores(self, name: str) -> bool:
        return any(map(self.weights.stores, self.spellings(name)))

    def fill(self, names: list[str], shape: Shape, *places: Place) -> None:
        """Fill the places with one tensor, which goes by any of these names."""
        sources = [source for name in names for source in self.sources(name, shape)]
        self._add(Slot(sources, list(places), self.dtype))

    def _add(self, slot: Slot) -> None:
        self.parameters.add(slot)
        slot.write(self.weights)

    def _linear(
        self,
        parts: dict[str, tuple[int, slice]],
        inputs: int,
        columns: slice,
        bias: bool,
        arrange: Arrange = lambda tensor: tensor,
    ) -> Linear:
        """`parts` gives each layer's outputs, and this rank's among them."""
        pieces = [
            Piece(self.sources(f"{name}.weight", (outputs, inputs)), (rows, columns), arrange)
            for name, (outputs, rows) in parts.items()
        ]
        if len(set(map(self._groups, pieces))) > 1 and not self.quantize:
            raise ValueError(f"{', '.join(parts)} are fused, and must be quantized alike")
        linear = self._matrix(pieces, range(len(pieces)))
        if not bias:
            return linear
        offset = self.empty(len(linear.weight))
        shares = offset.split([_size(piece)[0] for piece in pieces])
        for (name, (outputs, rows)), share in zip(parts.items(), shares, strict=True):
            self.fill([f"{name}.bias"], (outputs,), Place(share, None, (rows,), arrange))
        return Linear(linear.weight, offset, linear.scale)

    def _matrix(self, pieces: list[Piece], held: range) -> Linear:
        """The pieces with these indices, one below the other, in the format of the first."""
        first, heights = pieces[0], [_size(pieces[index])[0] for index in held]
        width, groups = _size(first)[1], self._groups(first)
        if groups > 1 and width % SCALE_GROUP:
            remedy = "raise --ep-size" if len(pieces) > 1 else "lower --tp-size"
            raise ValueError(
                f"{first.sources[0].name.removesuffix('.weight')} cannot be split among "
                f"{first.sources[0].shape[1] // width} ranks: each needs whole groups of "
                f"{SCALE_GROUP} inputs, which share an FP8 scale, so {remedy}"
            )
        taken = (0, 1) if self.quantize and groups <= 1 else (groups,)
        weight, scale = self.empty(sum(heights), width, dtype=FP8 if any(taken) else None), None
        if any(taken):
            columns = width // SCALE_GROUP if groups > 1 else 1
            scale = self.empty(len(weight), columns, dtype=torch.float32)
        scales = [None] * len(held) if scale is None else scale.split(heights)
        views = zip(weight.split(heights), scales, strict=True)
        for index, piece in enumerate(pieces):
            places = [Place(*next(views), piece.part, piece.arrange)] if index in held else []
            self._add(Slot(piece.sources, places, self.dtype, taken))
        return Linear(weight, None, scale)

    def _groups(self, piece: Piece) -> int:
        """The FP8 scales that a stored row has."""
        for source in piece.sources:
            if self.weights.stores(source.name):
                is_fp8 = source.read(self.weights, (slice(0, 1),)).dtype == FP8
                return source.scales(self.weights).shape[1] if is_fp8 else 0
        return 0


def _size(piece: Piece) -> list[int]:
    shape = piece.sources[0].shape
    return [len(range(size)[cut]) for size, cut in zip(shape, piece.part, strict=True)]
