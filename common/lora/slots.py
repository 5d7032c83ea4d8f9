"""A rank's adapters: all in host memory, and those of recent steps in slots on the device."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from msgspec import msgpack
from torch import Tensor

from common.kernels.interface import Linear
from common.loader.linear import Piece
from common.lora.peft import MERGE, Module, StoredAdapter, layer_name
from common.sampling.logits import upload
from common.step import Step

RANK_UNIT = 8
"""Slots are a multiple of this wide, which keeps cuBLAS on its kernels for aligned rows."""
LARGEST_CHANGE = 1e6
"""Bounds the norms of a layer's A and B, multiplied, and with the scale. A training run that has
not diverged stays far below it."""


@dataclass(frozen=True)
class SlotSizes:
    slots: int
    rank: int
    tokens: int
    """The most in a step."""
    targets: frozenset[str] = frozenset()
    """The last parts of the names of the layers that get room. Empty stands for all."""

    def has_room(self, name: str) -> bool:
        listed = not self.targets or name.rpartition(".")[2] in self.targets
        return listed and name.startswith("layers.")

    def shapes(self, pieces: list[Piece]) -> list[tuple[int, int, int, int]]:
        """Of the `Factors` of the linear layer that is made of these."""
        taken = sum(self.has_room(_name(piece)) for piece in pieces)
        alike = taken == len(pieces) and len({piece.rows.size for piece in pieces}) == 1
        blocks = taken if alike else 1
        ranks = taken // blocks * (self.rank + -self.rank % RANK_UNIT)
        outputs = sum(piece.rows.size for piece in pieces) // blocks
        return [(blocks, self.slots, ranks, n) for n in (pieces[0].columns.size, outputs)]

    def values(self, linears: list[tuple[Linear, list[Piece]]]) -> int:
        """In all slots."""
        return sum(math.prod(shape) for _, pieces in linears for shape in self.shapes(pieces))


class Factors(NamedTuple):
    """A block of a linear layer's outputs gains `x @ a.T @ b`, and `b` includes the scale.

    Fused layers of one size, such as gate and up, are a block each. Others share one block, in
    which a row of `b` is zero outside the outputs of its layer.
    """

    a: Tensor
    """[blocks, slots, ranks, inputs]"""
    b: Tensor
    """[blocks, slots, ranks, outputs of a block]"""


HostAdapter = dict[tuple[int, int], tuple[Tensor, Tensor]]
"""By `key_of` the linear layer and by block, the first rows of a slot's `a` and `b`."""


def key_of(linear: Linear) -> int:
    return id(linear.weight)


class AdapterSlots:
    """`check` may be called on any thread, and the rest on the one that launches steps."""

    def __init__(
        self, linears: list[tuple[Linear, list[Piece]]], sizes: SlotSizes, like: Tensor
    ) -> None:
        self._sizes, self._dtype, self._device = sizes, like.dtype, like.device
        self._pieces: dict[int, list[Piece]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        """By `layer_name`, of the whole layer. Those of other pipeline stages are here too."""
        self.factors: dict[int, Factors] = {}
        """By `key_of` the linear layer."""
        for linear, pieces in linears:
            taken = [piece for piece in pieces if sizes.has_room(_name(piece))]
            self._shapes |= {_name(piece): piece.source.shape for piece in taken}
            if taken and not linear.weight.is_meta:
                self._pieces[key_of(linear)] = pieces
                self.factors[key_of(linear)] = Factors(*map(like.new_zeros, sizes.shapes(pieces)))
        if unknown := sizes.targets - {name.rpartition(".")[2] for name in self._shapes}:
            raise ValueError(f"--lora-target-modules has {min(unknown)}, which takes no adapter")
        self.by_token = like.new_full([sizes.tokens], -1, dtype=torch.int32)
        """The slot of each token of the step, or -1."""
        self.active = False
        """Whether the step computes adapters."""
        self._forced = False
        self._stream = torch.cuda.Stream(like.device, priority=-1) if like.is_cuda else None
        self._held: dict[str, Future[HostAdapter]] = {}
        self._resident: OrderedDict[str, int] = OrderedDict()
        """Each digest's slot, the least recently used first."""
        self._cutter = ThreadPoolExecutor(1, "lora")

    @property
    def jobs(self) -> dict[str, Callable[[bytes], None]]:
        """What the first rank has every rank do between two steps."""
        return {"add_adapter": self._add, "drop_adapter": self._drop}

    @property
    def graph_stream(self) -> torch.cuda.Stream | None:
        """A second stream on a GPU, within `forced`."""
        return self._stream if self._forced else None

    def check(self, adapter: StoredAdapter) -> None:
        """Raise ValueError unless every rank can add it."""
        tensors = safetensors.torch.load(adapter.tensors)
        for name, module in adapter.modules.items():
            self._check_room(name, module)
            (outputs, inputs), a, b = self._shapes[name], tensors[module.a], tensors[module.b]
            for key, shape in (module.a, [module.rank, inputs]), (module.b, [outputs, module.rank]):
                if (found := list(tensors[key].shape)) != shape:
                    raise ValueError(
                        f"{key} has the shape {found}, and this model needs {shape} at rank "
                        f"{module.rank}: the adapter was made for another model or rank"
                    )
            a, b = a.float(), b.float() * module.scale
            # Other adapters' tokens are multiplied by B too, and zero times infinity is no zero.
            if not all(side.to(self._dtype).isfinite().all() for side in (a, b)):
                raise ValueError(f"the adapter's {name} is not finite as {self._dtype}")
            if not a.norm() * b.norm() <= LARGEST_CHANGE:
                raise ValueError(
                    f"the adapter's {name} is so large that activations would overflow: check "
                    "lora_alpha, and whether its training has diverged"
                )

    def wait_for(self, digest: str) -> None:
        """Until an adapter that was added can be used without delaying a step. On any thread."""
        self._held[digest].result()

    def begin(self, step: Step) -> bool:
        """Bring the step's adapters into slots. The copies go on the steps' own stream, so they
        follow the steps in flight, which may still use what they overwrite.

        Returns whether it has any. Every layer must then be given all the step's tokens.
        """
        self.active = self._forced or any(step.adapters)
        if not self.active:
            return False
        wanted = [digest for digest in dict.fromkeys(step.adapters) if digest]
        assert len(wanted) <= self._sizes.slots, "the scheduler keeps a step within the slots"
        for digest in sorted(wanted, key=lambda digest: digest not in self._resident):
            if digest not in self._resident:
                self._fill_slot(digest)
            self._resident.move_to_end(digest)
        by_row = [self._resident.get(digest, -1) for digest in step.adapters]
        by_token = np.repeat(by_row or [-1] * len(step.counts), step.counts).astype(np.int32)
        self.by_token[: len(by_token)] = upload(by_token, self._device)
        return True

    @contextmanager
    def forced(self) -> Iterator[None]:
        """Compute all steps as if they had adapters, to capture graphs and to warm up."""
        self._forced = self.active = True
        try:
            yield
        finally:
            self._forced = self.active = False

    def _check_room(self, name: str, module: Module) -> None:
        if name not in self._shapes:
            why = f"is no layer of this model that takes one: {MERGE}"
            if name.startswith("layers.") and not self._sizes.has_room(name):
                why = "has no room in the slots: add it to --lora-target-modules"
            raise ValueError(f"the adapter targets {name}, which {why}")
        if module.rank > self._sizes.rank:
            raise ValueError(
                f"the adapter has rank {module.rank} in {name}, and the slots have "
                f"{self._sizes.rank}: raise --max-lora-rank"
            )

    def _add(self, payload: bytes) -> None:
        adapter = msgpack.decode(payload, type=StoredAdapter)
        self._held[adapter.digest] = self._cutter.submit(self._cut, adapter)

    def _drop(self, digest: bytes) -> None:
        del self._held[digest.decode()]

    def _cut(self, adapter: StoredAdapter) -> HostAdapter:
        """This rank's share. Where ranks split a layer's inputs, their all-reduce sums it up."""
        tensors, cut = safetensors.torch.load(adapter.tensors), {}
        for key, pieces in self._pieces.items():
            blocks = [pieces] if len(self.factors[key].a) == 1 else [[each] for each in pieces]
            for index, block in enumerate(blocks):
                modules = [adapter.modules.get(_name(piece)) for piece in block]
                if any(modules):
                    cut[key, index] = self._cut_block(block, modules, tensors)
        return cut

    def _cut_block(
        self, pieces: list[Piece], modules: list[Module | None], tensors: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        ranks, row, column = sum(module.rank for module in modules if module), 0, 0
        a = self._host_zeros(ranks, pieces[0].columns.size)
        b = self._host_zeros(ranks, sum(piece.rows.size for piece in pieces))
        for piece, module in zip(pieces, modules, strict=True):
            if module:
                rows, inputs = slice(row, row + module.rank), piece.columns
                a[rows, : inputs.stored] = tensors[module.a][:, inputs.part]
                outputs = _own_outputs(tensors[module.b].float(), piece) * module.scale
                b[rows, column : column + len(outputs)] = outputs.T
                row = rows.stop
            column += piece.rows.size
        return a, b

    def _host_zeros(self, *shape: int) -> Tensor:
        on_gpu = self._device.type == "cuda"
        # Pinning on a thread that has chosen no device would open a context on GPU 0.
        with torch.cuda.device(self._device) if on_gpu else nullcontext():
            return torch.zeros(shape, dtype=self._dtype, pin_memory=on_gpu)

    def _fill_slot(self, digest: str) -> None:
        full = len(self._resident) == self._sizes.slots
        slot = self._resident.popitem(last=False)[1] if full else len(self._resident)
        self._resident[digest], adapter = slot, self._held[digest].result()
        sides = (side for both in self.factors.values() for side in both)
        torch._foreach_zero_([block[slot] for side in sides for block in side])
        for (key, block), factors in adapter.items():
            for side, values in zip(self.factors[key], factors, strict=True):
                side[block, slot, : len(values)].copy_(values, non_blocking=True)


def _name(piece: Piece) -> str:
    return layer_name(piece.name)


def _own_outputs(b: Tensor, piece: Piece) -> Tensor:
    """The rows of B that the loader took of the layer's weights, in the same order."""
    rows = b[piece.source.stored_row(piece.rows.first + torch.arange(piece.rows.stored))]
    return piece.arrange(rows) if piece.arrange else rows
