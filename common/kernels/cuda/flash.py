"""Attention for long chunks of prompts, by FlashInfer: FlashAttention 3 on Hopper, else 2."""

from collections.abc import Callable
from itertools import accumulate, cycle

import flashinfer
import torch
from torch import Tensor

from common.kernels.interface import KVCache
from common.step import Step

HEAD_DIMS = (64, 128, 256)
WORKSPACE_BYTES = 128 << 20

ChunkAttention = Callable[[int, Tensor, Tensor], None]
"""Takes the layer, the chunks' rotated QKV, and where to put the result."""


class Flash:
    def __init__(self, device: torch.device, dtype: torch.dtype, steps_in_flight: int) -> None:
        self._dtype = dtype
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        # A wrapper's plan waits in its pinned buffer until the GPU gets to that step.
        self._unpaged, self._paged = (
            cycle([wrapper(workspace) for _ in range(steps_in_flight)])
            for wrapper in (
                flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
                flashinfer.BatchPrefillWithPagedKVCacheWrapper,
            )
        )

    def takes(self, cache: KVCache, step: Step) -> bool:
        """Whether the step has chunks, and FlashInfer a kernel for them."""
        starts = step.starts[step.decodes :]
        readable = cache.pool.dtype == self._dtype or not any(starts)
        return bool(starts) and cache.head_dim in HEAD_DIMS and readable

    def plan(self, cache: KVCache, step: Step) -> ChunkAttention | None:
        """For the step's chunks. None if FlashInfer has no kernel for them."""
        starts, counts = step.starts[step.decodes :], step.counts[step.decodes :]
        if not self.takes(cache, step):
            return None
        bounds = _ints([0, *accumulate(counts)])
        heads = cache.query_heads, cache.kv_heads, cache.head_dim
        if not any(starts):
            # All keys and values are in this step's QKV, which is read faster than pages.
            unpaged = next(self._unpaged)
            unpaged.plan(bounds, bounds, *heads, causal=True, q_data_type=self._dtype)
            return lambda layer, qkv, out: unpaged.run(*cache.split(qkv), out=out)
        paged, size, first = next(self._paged), cache.page_size, step.page_starts[step.decodes]
        paged.plan(
            bounds,
            _ints([*step.page_starts[step.decodes :], len(step.pages)]) - first,
            _ints(step.pages[first:]),
            (_ints(starts) + _ints(counts) - 1) % size + 1,
            *(*heads, size),
            causal=True,
            q_data_type=self._dtype,
        )
        return lambda layer, qkv, out: paged.run(cache.split(qkv)[0], cache.pool[:, layer], out=out)


def _ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
