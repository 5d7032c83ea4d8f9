"""Latent attention for prompts, in the unabsorbed form: with each head's own keys and values.

The absorbed form multiplies a query with 1,088 values of each cached token, and this one with 320.
It first has to expand the latents, also those of a cached prefix, which pays from about 170
queries on.
"""

from dataclasses import dataclass
from itertools import accumulate, cycle

import flashinfer
import numpy as np
import torch
from torch import Tensor

from common.kernels.interface import KVCache, MLAWeights
from common.step import Step

RANK, ROTATED = 512, 64
PLAIN = 128
"""The size of a value and of a key's unrotated part. FlashInfer has a kernel for no other."""
WORKSPACE_BYTES = 16 << 20
LEAST_SCRATCH = 128 << 20
"""In values."""
FULL_LOAD = 128 * 128
"""The queries times heads that keep a whole GPU busy."""


@dataclass(frozen=True)
class ExpandedAttention:
    """For one step's chunks, so many `heads` at a time."""

    wrapper: flashinfer.BatchPrefillWithRaggedKVCacheWrapper
    slots: Tensor
    """The pages, and the places in them, of all tokens that the chunks see."""
    heads: int
    scratch: int

    def __call__(self, pool: Tensor, queries: Tensor, latent: MLAWeights, out: Tensor) -> None:
        """`pool` is the layer's. The queries' last part must be rotated and scaled already."""
        seen, heads = self.slots.shape[1], self.heads
        sizes = [seen * size for size in (RANK + ROTATED, heads * (PLAIN + ROTATED), heads * PLAIN)]
        parts = queries.new_empty(self.scratch)[: sum(sizes)].split(sizes)
        cached = parts[0].view(seen, -1)
        keys, values = (part.view(seen, heads, -1) for part in parts[1:])
        torch.ops.aten.index.Tensor_out(pool, [*self.slots], out=cached)
        latents = cached[:, :RANK]
        keys[:, :, PLAIN:] = cached[:, None, RANK:]
        unrotated, by_head = keys[:, :, :PLAIN].transpose(0, 1), latents.expand(heads, -1, -1)
        for first in range(0, queries.shape[1], heads):
            some = slice(first, first + heads)
            unrotated.baddbmm_(by_head, latent.keys[some].mT, beta=0, alpha=latent.scale)
            torch.mm(latents, latent.values[some].flatten(0, 1).T, out=values.flatten(1))
            self.wrapper.run(queries[:, some], keys, values, out=out[:, some])


class ExpansionPlanner:
    def __init__(self, cache: KVCache, steps_in_flight: int) -> None:
        self._heads, self._page_size = cache.query_heads, cache.page_size
        self._dtype, self._device = cache.pool.dtype, cache.pool.device
        workspace = cache.pool.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)
        # A wrapper's plan waits in its pinned buffer until the GPU gets to that step.
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper
        self._wrappers = cycle([wrapper(workspace, backend="fa3") for _ in range(steps_in_flight)])

    def plan(self, step: Step) -> ExpandedAttention | None:
        """None if the step has no chunks, or the absorbed form is better for them."""
        if step.chunks_mix_adapters:
            return None
        starts, counts = step.starts[step.decodes :], step.counts[step.decodes :]
        lengths = [start + count for start, count in zip(starts, counts, strict=True)]
        # As much as the absorbed form takes, so that a warm-up in either form has measured both.
        scratch = max(LEAST_SCRATCH, len(step.tokens) * self._heads * 2 * RANK)
        if not counts or not (heads := self._heads_at_once(counts, lengths, scratch)):
            return None
        wrapper = next(self._wrappers)
        wrapper.plan(
            *(
                torch.tensor([0, *accumulate(each)], dtype=torch.int32)
                for each in (counts, lengths)
            ),
            *(heads, heads, PLAIN + ROTATED, PLAIN),
            causal=True,
            sm_scale=1.0,
            q_data_type=self._dtype,
        )
        positions = np.concatenate([np.arange(length) for length in lengths])
        tables = np.repeat(step.page_starts[step.decodes :], lengths)
        pages = np.array(step.pages)[tables + positions // self._page_size]
        slots = torch.from_numpy(np.stack([pages, positions % self._page_size])).pin_memory()
        return ExpandedAttention(wrapper, slots.to(self._device, non_blocking=True), heads, scratch)

    def _heads_at_once(self, counts: list[int], lengths: list[int], scratch: int) -> int:
        """As many as there is room for, or 0 if expanding would not pay."""
        tokens, seen = sum(counts), sum(lengths)
        fitting = (scratch // seen - RANK - ROTATED) // (2 * PLAIN + ROTATED)
        if fitting < 1:
            return 0
        heads = min(self._heads, 1 << fitting.bit_length() - 1)
        pairs = sum(n * (length - n / 2) for n, length in zip(counts, lengths, strict=True))
        idle = max(1, FULL_LOAD / (tokens * heads)) if heads < self._heads else 1
        expanded = seen * 2 * PLAIN * RANK + pairs * (2 * PLAIN + ROTATED) * idle
        return heads if expanded < tokens * 2 * PLAIN * RANK + pairs * (2 * RANK + ROTATED) else 0
