"""CUDA graphs in pieces, with calls between them that no graph can hold."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

_recording: ContextVar["Graph | None"] = ContextVar("recording", default=None)


class Graph:
    """What `compute` launches. It is one piece unless `compute` calls `outside_graphs`.

    `compute` gets a function to mark its progress with. `memory` is a pool that graphs share.
    """

    def __init__(
        self, compute: Callable[[Callable[[int], None]], object], memory: tuple[int, int]
    ) -> None:
        self._memory = memory
        self._launches: list[tuple[Callable[[], None], list[int]]] = []
        """Each with the marks that were made during it."""
        self._begin_piece()
        outer = _recording.set(self)
        try:
            compute(lambda mark: self._launches[-1][1].append(mark))
        finally:
            _recording.reset(outer)
        self._piece.capture_end()

    def replay(self, report: Callable[[int], None]) -> None:
        """Reports each mark once its piece has been launched, but for those of the last piece."""
        for launch, marks in self._launches[:-1]:
            launch()
            for mark in marks:
                report(mark)
        self._launches[-1][0]()

    def leave_out(self, call: Callable[..., None], *tensors: Tensor) -> None:
        self._piece.capture_end()
        self._launches.append((partial(call, *map(_borrowed, tensors)), []))
        self._begin_piece()

    def _begin_piece(self) -> None:
        self._piece = torch.cuda.CUDAGraph()
        self._launches.append((self._piece.replay, []))
        self._piece.capture_begin(self._memory, capture_error_mode="thread_local")  # type: ignore[arg-type]


def outside_graphs(call: Callable[..., None], *tensors: Tensor) -> None:
    """`call(*tensors)` now, or in each replay of the graph that is being recorded."""
    if graph := _recording.get():
        graph.leave_out(call, *tensors)
    else:
        call(*tensors)


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, but not kept from the layers and the graphs that are recorded later."""
    storage = tensor.untyped_storage()
    where = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),)}
    array = SimpleNamespace(__cuda_array_interface__={"version": 2, "typestr": "|u1", **where})
    values = torch.as_tensor(array, device=tensor.device).view(tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
