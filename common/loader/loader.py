"""Layers that load their own shard of a checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from common.distributed.ranks import ALONE, Ranks
from common.kernels.interface import FP8, Experts, Linear, Norm, scales_by_row
from common.kernels.scales import SCALE_GROUP
from common.loader.parameters import (
    ALL,
    Arrange,
    Format,
    Parameters,
    Part,
    Slot,
    TensorPlace,
    TensorSource,
)
from common.loader.weights import Shape, Weights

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

    sources: list[TensorSource]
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
        self.fill([name], shape, TensorPlace(values, part=(part,)))
        return values

    def norm(self, name: str, size: int, eps: float, offset: float = 0) -> Norm:
        """`offset` is added to the weight, which then needs float32."""
        if not offset:
            return Norm(self.tensor(f"{name}.weight", size), eps)
        values = self.empty(size, dtype=torch.float32)
        self.fill(
            [f"{name}.weight"], (size,), TensorPlace(values, arrange=lambda w: w.float() + offset)
        )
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
        self,
        name: str,
        count: int,
        inner: int,
        hidden: int,
        parts: tuple[str, ...] = EXPERT_PARTS,
        shared: tuple[str, int] = ("", 0),
    ) -> Experts:
        """This rank's, stored one by one as `parts` or stacked as transformers holds them.

        `shared` names a gated layer that is so many experts wide. It is cut into as many more.
        """
        sharing = self.ranks.size // self.ranks.expert_groups
        if inner % sharing:
            raise ValueError(
                f"an expert's {inner} features cannot be split among {sharing} ranks: "
                "raise --ep-size"
            )
        group, member = divmod(self.ranks.rank, sharing)
        total = count + shared[1]
        mine = range(total)[Shard(group, self.ranks.expert_groups).part(total)]
        cut = Shard(member, sharing).part(inner)

        def stack(down: bool) -> Linear:
            names = parts[2:] if down else parts[:2]
            pieces = [
                self._expert_piece(name, count, expert, names, each, inner, hidden, cut)
                for expert in range(count)
                for each in names
            ]
            for start in range(0, shared[1] * inner, inner):
                own = slice(start + cut.start, start + cut.stop)
                shape, part = _expert_layout(down, shared[1] * inner, hidden, own)
                pieces += [
                    Piece(self.sources(f"{shared[0]}.{n}.weight", shape), part) for n in names
                ]
            return self._matrix(pieces, range(mine.start * len(names), mine.stop * len(names)))

        return Experts(len(mine), stack(down=False), stack(down=True), mine.start)

    def can_fuse_shared(
        self, routed: str, shared: str, inner: int, hidden: int, count: int
    ) -> bool:
        """Whether shared experts are stored, and would be split among ranks, as routed ones are."""

        def formats(name: str, width: int) -> list[Format]:
            shapes = (
                _expert_layout(each == "down_proj", width, hidden)[0] for each in EXPERT_PARTS
            )
            names = (f"{name}.{each}.weight" for each in EXPERT_PARTS)
            return list(map(self._format, map(self.sources, names, shapes)))

        alike = formats(f"{routed}.0", inner) == formats(shared, inner * count)
        return alike and self.ranks.expert_groups == 1

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype or self.dtype)

    def sources(self, name: str, shape: Shape) -> list[TensorSource]:
        return [TensorSource(spelling, shape) for spelling in self.spellings(name)]

    def stores(self, name: str) -> bool:
        return any(spelling in self.weights for spelling in self.spellings(name))

    def fill(self, names: list[str], shape: Shape, *places: TensorPlace) -> None:
        """Fill the places with one tensor, which goes by any of these names."""
        sources = [source for name in names for source in self.sources(name, shape)]
        self._add(Slot(sources, list(places), self.dtype))

    def _expert_piece(
        self,
        name: str,
        count: int,
        expert: int,
        fused: tuple[str, ...],
        matrix: str,
        inner: int,
        hidden: int,
        cut: slice,
    ) -> Piece:
        """One of an expert's matrices, which transformers stacks with the others of `fused`."""
        down = len(fused) == 1
        shape, part = _expert_layout(down, inner, hidden, cut)
        first, whole = fused.index(matrix) * shape[0], (count, len(fused) * shape[0], shape[1])
        stacked = [
            TensorSource(spelling, whole, expert, range(first, first + shape[0]))
            for spelling in self.spellings(f"{name}.{'down_proj' if down else 'gate_up_proj'}")
        ]
        return Piece(self.sources(f"{name}.{expert}.{matrix}.weight", shape) + stacked, part)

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
        if len({self._format(piece.sources) for piece in pieces}) > 1 and not self.quantize:
            raise ValueError(f"{', '.join(parts)} are fused, and must be quantized alike")
        linear = self._matrix(pieces, range(len(pieces)))
        if not bias:
            return linear
        offset = self.empty(len(linear.weight))
        shares = offset.split([_size(piece)[0] for piece in pieces])
        for (name, (outputs, rows)), share in zip(parts.items(), shares, strict=True):
            self.fill([f"{name}.bias"], (outputs,), TensorPlace(share, None, (rows,), arrange))
        return Linear(linear.weight, offset, linear.scale)

    def _matrix(self, pieces: list[Piece], held: range) -> Linear:
        """The pieces with these indices, one below the other, in the format of the first."""
        first, heights = pieces[0], [_size(pieces[index])[0] for index in held]
        width, stored = _size(first)[1], self._format(first.sources)
        grouped = stored in ("groups", "blocks")
        if grouped and width % SCALE_GROUP:
            remedy = "raise --ep-size" if len(pieces) > 1 else "lower --tp-size"
            raise ValueError(
                f"{first.sources[0].name.removesuffix('.weight')} cannot be split among "
                f"{first.sources[0].shape[1] // width} ranks: each needs whole groups of "
                f"{SCALE_GROUP} inputs, which share an FP8 scale, so {remedy}"
            )
        taken: tuple[Format, ...] = (
            ("plain", "rows") if self.quantize and not grouped else (stored,)
        )
        plain = taken == ("plain",)
        weight, scale = self.empty(sum(heights), width, dtype=None if plain else FP8), None
        scales: Iterable[Tensor | None] = [None] * len(held)
        if not plain:
            columns = width // SCALE_GROUP if grouped else 1
            blocks = stored == "blocks" and columns > 1 and _keep_blocks([pieces[i] for i in held])
            rows = [-(-height // SCALE_GROUP) for height in heights] if blocks else heights
            scale = self.empty(sum(rows), columns, dtype=torch.float32)
            scales = scale.split(rows)
        views = zip(weight.split(heights), scales, strict=True)
        for index, piece in enumerate(pieces):
            places = [TensorPlace(*next(views), piece.part, piece.arrange)] if index in held else []
            self._add(Slot(piece.sources, places, self.dtype, taken))
        return Linear(weight, None, scale)

    def _format(self, sources: list[TensorSource]) -> Format:
        for source in sources:
            if source.name in self.weights:
                is_fp8 = source.read(self.weights, (slice(0, 1),)).dtype == FP8
                return source.format(source.scales(self.weights) if is_fp8 else None)
        return "plain"


def _expert_layout(down: bool, inner: int, hidden: int, cut: slice = ALL) -> tuple[Shape, Part]:
    """The shape of one of an expert's matrices, and its part with these inner features."""
    return ((hidden, inner), (ALL, cut)) if down else ((inner, hidden), (cut, ALL))


def _keep_blocks(pieces: list[Piece]) -> bool:
    """Whether, one below the other, every SCALE_GROUP of their rows are of one stored block."""
    if len(pieces) > 1 and any(_size(piece)[0] % SCALE_GROUP for piece in pieces):
        return False
    for piece in pieces:
        rows = torch.arange(piece.sources[0].shape[0])[piece.part[0], None]
        blocks = piece.arrange(rows // SCALE_GROUP)
        if not torch.equal(blocks, scales_by_row(blocks[::SCALE_GROUP], len(blocks))):
            return False
    return True


def _size(piece: Piece) -> list[int]:
    shape = piece.sources[0].shape
    return [len(range(size)[cut]) for size, cut in zip(shape, piece.part, strict=True)]
