"""Where each tensor of a checkpoint lies in a model, so that it can be written again in place."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from common.kernels.interface import FP8, FP8_MAX, Linear, scales_by_row
from common.kernels.scales import SCALE_GROUP
from common.loader.weights import Shape, Weights, read_scales, read_tensor

ALL = slice(None)
BLOCK_VALUES = 1 << 23
"""The most that go to the device at once: in an update, the KV pool leaves little room there."""
Part = tuple[slice, ...]
Arrange = Callable[[Tensor], Tensor]
Format = Literal["plain", "rows", "groups", "blocks"]
FORMATS: dict[Format, str] = {
    "plain": "without FP8",
    "rows": "as FP8 with one scale a row",
    "groups": f"as FP8 with a scale for every {SCALE_GROUP} inputs of a row",
    "blocks": f"as FP8 in blocks of {SCALE_GROUP} x {SCALE_GROUP}",
}


@dataclass(frozen=True)
class TensorSource:
    """A name under which a checkpoint may store a tensor."""

    name: str
    shape: Shape
    expert: int | None = None
    rows: range = range(0)
    """Of that expert, if the stored tensor is a stack of all."""

    def read(self, weights: Weights, part: Part = (ALL,)) -> Tensor:
        if self.expert is None:
            return read_tensor(weights, self.name, self.shape, part)
        rows = self.rows[part[0]]
        part = slice(self.expert, self.expert + 1), slice(rows.start, rows.stop), *part[1:]
        return read_tensor(weights, self.name, self.shape, part)[0]

    def scales(self, weights: Weights) -> Tensor:
        if len(self.shape) != 2:
            raise ValueError(f"{self.name} is stored as FP8, which only a single matrix may be")
        return read_scales(weights, self.name, self.shape)

    def format(self, scales: Tensor | None) -> Format:
        if scales is None:
            return "plain"
        if scales.shape[1] == 1:
            return "rows"
        return "groups" if len(scales) == self.shape[0] else "blocks"


@dataclass(frozen=True)
class TensorPlace:
    """Holds a part of a tensor."""

    values: Tensor
    scales: Tensor | None = None
    """As `Linear.scale`."""
    part: Part = (ALL,)
    arrange: Arrange = lambda tensor: tensor
    """Applied to the part, and to its scales if it stays FP8."""


@dataclass(frozen=True)
class Slot:
    sources: list[TensorSource]
    """The usual one first."""
    places: list[TensorPlace]
    """None, for another rank's expert."""
    dtype: torch.dtype
    formats: tuple[Format, ...] = tuple(FORMATS)
    """Those in which the tensor may be stored."""

    def stored(self, weights: Weights) -> list[TensorSource]:
        return [source for source in self.sources if source.name in weights]

    def source(self, weights: Weights) -> TensorSource:
        return (self.stored(weights) or self.sources)[0]

    def check(self, weights: Weights) -> None:
        source = self.source(weights)
        tensor = source.read(weights)
        scales = self._scales(source, tensor, weights)
        for values in [tensor] if scales is None else [tensor.bfloat16(), scales]:
            if not torch.stack(values.aminmax()).to(self.dtype).isfinite().all():
                raise ValueError(f"{source.name} has values that are not finite as {self.dtype}")
        for other in self.stored(weights)[1:]:
            if not torch.equal(tensor.float(), other.read(weights).float()):
                raise ValueError(f"{source.name} and {other.name} differ, and are one tensor here")

    def write(self, weights: Weights) -> None:
        source = self.source(weights)
        for place in self.places:
            tensor = source.read(weights, place.part)
            scales = self._scales(source, tensor, weights)
            if scales is not None:
                scales = _cut(scales_by_row(scales, source.shape[0]), source.shape[1], place.part)
            if place.scales is not None and scales is not None:
                every = Linear(place.values, scale=place.scales).block_rows
                place.scales.copy_(place.arrange(scales)[::every])
                place, scales = replace(place, scales=None), None
            if tensor.numel() <= BLOCK_VALUES or place.arrange(tensor) is not tensor:
                self._put(place, tensor, scales)
                continue
            height = -(-BLOCK_VALUES * len(tensor) // tensor.numel())
            for rows in (slice(at, at + height) for at in range(0, len(tensor), height)):
                block = TensorPlace(place.values[rows], _rows(place.scales, rows))
                self._put(block, tensor[rows], _rows(scales, rows))

    def _put(self, place: TensorPlace, tensor: Tensor, scales: Tensor | None) -> None:
        """Unpacks a tensor that comes with scales, and quantizes one whose place has some."""
        tensor = tensor.to(place.values.device)
        if scales is not None:
            tensor = Linear(tensor.contiguous(), scale=scales.to(tensor.device)).dense(self.dtype)
        elif place.scales is not None:
            scales = tensor.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
            tensor = (tensor / scales).to(FP8)
            place.scales.copy_(place.arrange(scales))
        place.values.copy_(place.arrange(tensor))

    def _scales(self, source: TensorSource, tensor: Tensor, weights: Weights) -> Tensor | None:
        scales = source.scales(weights) if tensor.dtype == FP8 else None
        if (stored := source.format(scales)) not in self.formats:
            raise ValueError(
                f"{source.name} is stored {FORMATS[stored]}, and the model takes it "
                f"{' or '.join(FORMATS[each] for each in self.formats)}"
            )
        return scales


class Parameters:
    """Writing keeps every address, since CUDA graphs hold them."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._shapes: dict[str, Shape] = {}

    @property
    def shapes(self) -> Mapping[str, Shape]:
        """Whole shapes, by every name that is taken. They are the same on all ranks.

        A tensor may have several names, as a tied table has. FP8 scales are not listed.
        """
        return self._shapes

    def add(self, slot: Slot) -> None:
        self._slots.append(slot)
        self._shapes.update({source.name: source.shape for source in slot.sources})

    def covered_by(self, names: Collection[str]) -> bool:
        """Whether these leave no tensor out."""
        return all(any(source.name in names for source in slot.sources) for slot in self._slots)

    def check(self, weights: Weights, whole: bool) -> None:
        """Raise ValueError unless `assign` would succeed and, if `whole`, leave nothing out.

        Tensors are read in full, so that every rank comes to the same verdict.
        """
        for slot in self._slots:
            if slot.stored(weights):
                slot.check(weights)
            elif whole:
                raise ValueError(f"the checkpoint has no tensor {slot.sources[0].name}")

    def written_by(self, weights: Weights) -> list[Tensor]:
        """The model's tensors, or views of them, that `assign` would change."""
        places = [place for slot in self._slots if slot.stored(weights) for place in slot.places]
        return [t for place in places for t in (place.values, place.scales) if t is not None]

    def assign(self, weights: Weights) -> None:
        """Write every tensor that `weights` stores."""
        for slot in self._slots:
            if slot.stored(weights):
                slot.write(weights)


def _rows(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def _cut(scales: Tensor, inputs: int, part: Part) -> Tensor:
    groups = scales.shape[1]
    if groups == 1 or part[1:] in ((), (ALL,)):
        return scales[part[0]]
    return scales[part[0], part[1].start * groups // inputs : part[1].stop * groups // inputs]
