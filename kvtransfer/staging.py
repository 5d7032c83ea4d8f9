"""Where pages arrive whose heads must be sliced or joined before they go into the pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvtransfer.heads import HeadSource
from kvtransfer.ranges import ByteRange

SLOTS = 8
SLOT_BYTES = 16 << 20


def allocate_staging(device: torch.device) -> Tensor:
    """Call this before the pool takes what is left. Host memory costs nothing until it is used."""
    return torch.empty(SLOTS, SLOT_BYTES, dtype=torch.uint8, device=device)


class StagingBuffer:
    """It sees the pool as rows, each of which is one token's keys or values in one layer."""

    def __init__(self, pool: Tensor, slots: Tensor) -> None:
        self.slots, self.head_bytes = slots, pool.shape[-1] * pool.itemsize
        self._word = torch.int64 if self.head_bytes % 8 == 0 else torch.uint8
        self._rows = pool.view(self._word).flatten(0, -3)
        # Not the runner's, on which a copy would wait for whole steps.
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def place(self, slot: int, source: HeadSource, runs: Sequence[ByteRange]) -> None:
        """The slot holds these runs of the source's rows, end to end. Waits for the copies."""
        rows = sum(run.length for run in runs)
        arrived = self.slots[slot, : rows * source.heads * self.head_bytes].view(self._word)
        needed = arrived.view(rows, source.heads, -1)[:, source.theirs]
        with torch.cuda.stream(self._stream):
            for run, part in zip(runs, needed.split([run.length for run in runs]), strict=True):
                self._rows[run.destination : run.destination + run.length, source.ours] = part
        if self._stream:
            self._stream.synchronize()
